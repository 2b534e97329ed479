// The built-in models, devices, runtimes and flags, which are in the page before the engine has started.

import type { Catalogue } from "./protocol.ts";

export const catalogue: Catalogue = JSON.parse(document.getElementById("catalogue")?.textContent ?? "");

/** The count and the name in `8xh100-sxm`. */
export function splitCluster(cluster: string): [count: string, name: string] {
  const match = /^(\d+)x(.*)$/s.exec(cluster);
  return match ? [match[1], match[2]] : ["1", cluster];
}

export const joinCluster = (count: string, name: string) => (["", "1"].includes(count) ? name : `${count}x${name}`);

/** How many devices a cluster has, as far as its name tells. */
export function deviceCount(cluster: string): number {
  const [count, name] = splitCluster(cluster);
  return (Number(count) || 1) * (catalogue.instances.find((each) => each.name === name)?.count ?? 1);
}
