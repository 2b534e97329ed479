// All that the page shows follows from this, and the address holds all of it.

import type { Client } from "./client.ts";
import { JOBS, type Job, jobOf, startOf } from "./jobs.ts";
import type { Fault, Question } from "./protocol.ts";

export const VIEWS = ["answer", "devices", "search", "compare"] as const;

export interface State {
  question: Question;
  job: Job;
  view: (typeof VIEWS)[number];
  /** The command that this one is compared with. */
  against: string | null;
}

/** Makes a change. The browser's Back button undoes a `leap`, and passes over what was typed. */
export type Change = (changed: Partial<State>, leap?: boolean) => void;

const bare = (line: string) => line.replace(/^dryfit /, "");

/** As in `#run%20gpt2&view=devices`. What goes without saying is left out. */
export function addressOf({ question, job, view, against }: State, line: string): string {
  const extras = {
    job: job !== jobOf(question) && job.key,
    view: view !== "answer" && view,
    against: view === "compare" && against && bare(against),
  };
  const pairs = Object.entries(extras).flatMap(([key, value]) =>
    value ? [`&${key}=${encodeURIComponent(value)}`] : [],
  );
  return `#${encodeURIComponent(bare(line))}${pairs.join("")}`;
}

/** A `%` that was typed into the address bar, as in `90%`, stands for itself. */
const decoded = (text: string) =>
  text.replace(/(%[\da-f]{2})+/gi, (encoded) => new URLSearchParams(`_=${encoded}`).get("_") ?? encoded);

/** An address that cannot be read gives the first job, and its fault. */
export async function stateAt(address: string, client: Client): Promise<[State, Fault | undefined]> {
  const [line, ...pairs] = address.slice(1).split(/&(?=(?:job|view|against)=)/);
  const extras = new Map(pairs.map((pair) => [pair.split("=")[0], decoded(pair.slice(pair.indexOf("=") + 1))]));
  const parsed = line ? await client.ask("parse", { line: decoded(line) }) : null;
  const question = parsed?.value ?? startOf(JOBS[0]);
  const state: State = {
    question,
    job: JOBS.find((job) => job.key === extras.get("job")) ?? jobOf(question),
    view: VIEWS.find((view) => view === extras.get("view")) ?? "answer",
    against: extras.get("against") ?? null,
  };
  return [state, parsed?.error];
}
