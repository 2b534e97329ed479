// The page: each change of the state is asked of the engine, and shown in the form, the address and the chosen view.

import { createAnswerView } from "./answer.ts";
import { Client, compiled, files } from "./client.ts";
import { createCompareView } from "./compare.ts";
import { byId, causeOf, contentOf, faultOf } from "./elements.ts";
import { createForm } from "./form.ts";
import { JOBS, jobOf, startOf } from "./jobs.ts";
import type { Answer, Question, Reply } from "./protocol.ts";
import { isQuantizationFile, isSearch } from "./question.ts";
import { acrossDevices, createSearchView, DEVICE_GROUPS } from "./search.ts";
import { addressOf, type Change, type State, stateAt, VIEWS } from "./state.ts";

/** An answer that is no longer wanted is waited for this long, since a new engine starts with empty caches. */
const MILLISECONDS_OF_PATIENCE = 400;

// Searches and charts have an engine of their own, so that they never hold up the verdict.
const [live, background] = [new Client(), new Client()];
let state: State = { question: startOf(JOBS[0]), job: JOBS[0], view: "answer", against: null };
let [isAsking, isOutdated, isLeap, patience] = [false, false, false, 0];
let deviceGroup: number | undefined;

const change: Change = (changed, leap = false) => {
  state = { ...state, ...changed };
  isLeap ||= leap;
  form.show();
  showTabs();
  refresh();
};

async function openFile(file: File) {
  // Every checkpoint has files of these names, and those of the last must not mix with the next.
  if (file.name === "config.json" && files.has(file.name)) {
    for (const name of files.keys()) if (isQuantizationFile(name)) files.delete(name);
    for (const client of [live, background]) client.restart();
  }
  if (files.has(file.name) && state.against?.includes(file.name)) state.against = null;
  const fault = (await live.open(file))?.error;
  if (!fault) files.set(file.name, file);
  searchView.forget();
  return fault;
}

const form = createForm(() => state, change, openFile);
const answerView = createAnswerView(background, form.reveal);
const searchView = createSearchView(background);
const compareView = createCompareView(live, change);
const [verdict, panel] = [byId("verdict"), byId("panel")];
const tabs = VIEWS.map((view) => button("", () => change({ view }, true)));

function showTabs() {
  const titles = ["Answer", "Where it fits", state.job.search(state.question).title, "Compare"];
  for (const [index, tab] of tabs.entries()) {
    Object.assign(tab, { textContent: titles[index], ariaCurrent: String(VIEWS[index] === state.view) });
  }
  byId("tabs").hidden = isSearch(state.question);
}

function showVerdict(reply: Reply<Answer>) {
  form.showFault(reply.error);
  const sentence = reply.value && contentOf(reply.value).querySelector(":not(.card) > .verdict, .chips + .verdict");
  verdict.className = sentence?.className ?? "verdict neutral";
  verdict.textContent = reply.error
    ? `No answer: ${causeOf(reply.error).replaceAll("`", "")}`
    : (sentence?.textContent ?? reply.value.title);
  document.title = reply.value?.title ? `${reply.value.title} · dryfit` : "dryfit";
  byId("title").textContent = reply.value?.title ?? "Something has to change";
}

function showPanel(element: HTMLElement) {
  if (element !== searchView.element) searchView.cancel();
  if (panel.firstChild !== element) panel.replaceChildren(element);
}

function showView(question: Question, answer: Answer) {
  const { view, job } = state;
  showPanel({ answer: answerView, compare: compareView, devices: searchView, search: searchView }[view].element);
  if (view === "answer") answerView.show(question, answer);
  if (view === "compare") compareView.show(state.against ?? answer.line, answer);
  if (view === "search") searchView.show(job.search(question).question, job.search(question).about);
  if (view !== "devices") return;
  const group = deviceGroup ?? (job.key === "local" ? 1 : 0);
  const groups = chooser(
    DEVICE_GROUPS.map(([name]) => name),
    group,
    (chosen) => {
      deviceGroup = chosen;
      change({});
    },
  );
  searchView.show(acrossDevices(question, group), `${job.title} with the same settings, on other devices.`, groups);
}

function showAddress(line: string) {
  if (state.view === "compare") state.against ??= line;
  const address = addressOf(state, line);
  if (address !== location.hash) history[isLeap ? "pushState" : "replaceState"](null, "", address);
  isLeap = false;
}

async function ask(question: Question) {
  const lineReply = live.ask("line", { question });
  const reply = isSearch(question) ? undefined : await live.ask("answer", { question, depth: "verdict" });
  const line = (await lineReply)?.value;
  if (isOutdated || reply === null || !line) return;
  showAddress(line);
  // The last answer stays in sight, dimmed, while a setting is wrong.
  panel.inert = Boolean(reply?.error);
  panel.classList.toggle("stale", panel.inert);
  if (!reply) {
    Object.assign(verdict, { className: "verdict neutral", textContent: "Searching…" });
    showPanel(searchView.element);
    searchView.forget();
    return searchView.show(question, "", [], showVerdict);
  }
  showVerdict(reply);
  if (reply.error) return searchView.cancel();
  form.showResolved(question, JSON.parse(reply.value.json).scenario ?? {});
  showView(question, reply.value);
}

/** Of changes that come faster than their answers, only the last is answered. */
async function refresh() {
  if (isAsking) {
    if (!isOutdated) patience = window.setTimeout(() => live.cancel(), MILLISECONDS_OF_PATIENCE);
    isOutdated = true;
    return;
  }
  [isAsking, byId("results").ariaBusy] = [true, "true"];
  do {
    isOutdated = false;
    await ask(state.question);
    clearTimeout(patience);
  } while (isOutdated);
  [isAsking, byId("results").ariaBusy] = [false, "false"];
}

async function followAddress() {
  const [found, fault] = await stateAt(location.hash, live);
  if (!fault) return change(found);
  // The address stays as it was typed, and no other question is answered in its place.
  showVerdict({ error: fault });
  form.showFault();
  panel.replaceChildren(faultOf({ ...fault, place: fault.place || "the address" }));
}

commands.open = async (line) => {
  const question = (await live.ask("parse", { line }))?.value;
  if (!question) return;
  const isSameJob = jobOf(question) === jobOf(state.question);
  const view = state.view === "compare" ? "compare" : "answer";
  change({ question, view, job: isSameJob ? state.job : jobOf(question) }, true);
  byId("title").scrollIntoView({ block: "nearest" });
};

function acceptDrops() {
  const hint = byId("drop");
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    hint.hidden = false;
  });
  hint.ondragleave = () => Object.assign(hint, { hidden: true });
  addEventListener("drop", (event) => {
    hint.hidden = true;
    if (!event.dataTransfer?.files.length) return;
    event.preventDefault();
    form.takeFiles([...event.dataTransfer.files]);
  });
}

followTheme(byId("theme"));
byId("theme").before(copyButton(() => location.href, "Copy link"));
byId("tabs").append(...tabs);
byId("form").onsubmit = (event) => event.preventDefault();
acceptDrops();
addEventListener("popstate", followAddress);
compiled.catch((failure) => verdict.replaceChildren(`This browser cannot run dryfit: ${failure}`));
form.show();
showTabs();
followAddress();
