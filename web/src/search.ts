// A sweep or a search, with its progress and a button that cancels it.

import { arranged, MILLISECONDS_BEFORE_SLOW_WORK } from "./answer.ts";
import { catalogue, deviceCount, joinCluster } from "./catalogue.ts";
import type { Client } from "./client.ts";
import { faultOf, noteOf, partOf } from "./elements.ts";
import type { Answer, Catalogue, Question, Reply } from "./protocol.ts";
import { settingOf, withFlag, without } from "./question.ts";

type Device = Catalogue["devices"][number];

export const DEVICE_GROUPS: [name: string, includes: (device: Device) => boolean][] = [
  ["GPUs for rent", ({ kind, dollars_per_hour }) => kind === "gpu" && dollars_per_hour !== null],
  ["All GPUs", ({ kind }) => kind === "gpu"],
  ["Every device", () => true],
];

/** The same question, on as many of each device of a group. */
export function acrossDevices(question: Question, group: number): Question {
  const count = String(deviceCount(settingOf(question, "cluster")));
  const clusters = catalogue.devices.filter(DEVICE_GROUPS[group][1]).map(({ name }) => joinCluster(count, name));
  const general = without(question, "cluster", "capacity", "price", "per-node", "network");
  return { ...withFlag(general, "vary", `cluster=${clusters.join(",")}`), command: "sweep" };
}

export function createSearchView(background: Client) {
  const [bar, text] = [make("progress", { ariaLabel: "Progress" }), make("span", { className: "note" })];
  const [lead, results] = [make("div", { className: "tools lead" }), make("div", { className: "stack" })];
  const [stop, again] = [button("Cancel", cancel), button("Search again", () => start())];
  const status = make("div", { id: "progress", hidden: true }, bar, text, stop, again);
  let [asked, timer, isDone]: [string, number, boolean] = ["", 0, false];
  let onReply: (reply: Reply<Answer>) => void = () => {};

  function showStatus(isRunning: boolean, words: string) {
    [status.hidden, bar.hidden, stop.hidden, again.hidden] = [false, !isRunning, !isRunning, isRunning];
    text.textContent = words;
  }

  function cancel() {
    clearTimeout(timer);
    if (isDone || !asked) return;
    background.cancel();
    showStatus(false, "Cancelled.");
  }

  async function run() {
    const reply = await background.ask(
      "answer",
      { question: JSON.parse(asked), depth: "charts" },
      ({ done, total }) => {
        Object.assign(bar, { max: total, value: done });
        text.textContent = `${formats.count(done)} of ${formats.count(total)}`;
      },
    );
    if (!reply) return;
    [isDone, status.hidden, results.inert] = [true, true, false];
    results.classList.remove("stale");
    onReply(reply);
    if (reply.error) return results.replaceChildren(faultOf(reply.error));
    results.replaceChildren(arranged(reply.value));
    // Here the list is the answer, and the plot explains it.
    const list = partOf(results, "results");
    if (list) results.querySelector(".card:has([data-widget=plot])")?.before(list);
    bringToLife(results);
  }

  function start(delay = 0) {
    cancel();
    isDone = false;
    bar.removeAttribute("value");
    showStatus(true, "Starting…");
    results.classList.add("stale");
    results.inert = true;
    timer = window.setTimeout(run, delay);
  }

  return {
    element: make("div", { className: "stack" }, lead, status, results),
    cancel,
    /** `tools` stand beside what the search is `about`. */
    show(question: Question, about: string, tools: HTMLElement[] = [], listener: typeof onReply = () => {}) {
      if (lead.firstChild?.textContent !== about) {
        lead.replaceChildren(noteOf(about), ...tools);
        results.replaceChildren();
      } else if (isDone && asked === JSON.stringify(question)) return;
      [asked, onReply] = [JSON.stringify(question), listener];
      start(results.firstChild ? MILLISECONDS_BEFORE_SLOW_WORK : 0);
    },
    /** Its files have changed. */
    forget() {
      isDone = false;
    },
  };
}
