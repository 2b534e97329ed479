// Two setups side by side: the one that was kept, and the one in the form.

import type { Client } from "./client.ts";
import { card, contentOf, faultOf, noteOf, partOf } from "./elements.ts";
import type { Answer, Reply } from "./protocol.ts";
import { isSearch } from "./question.ts";
import type { Change } from "./state.ts";

/** A key of a report's JSON, its format, whether more is better, and a factor for its unit. */
const FIGURES: [title: string, path: string, format: Format, moreIsBetter: boolean, factor?: number][] = [
  ["Whole run", "budget.days", "seconds", false, 86400],
  ["Cost of the whole run", "budget.dollars", "dollars", false],
  ["Step", "step_seconds", "seconds", false],
  ["First token (TTFT)", "first_token_seconds", "seconds", false],
  ["Each further token (TPOT)", "per_token_seconds", "seconds", false],
  ["First token (TTFT), p90", "first_token.p90_seconds", "seconds", false],
  ["Each further token (TPOT), p90", "per_token.p90_seconds", "seconds", false],
  ["Requests a second, at the most", "capacity_requests_per_second", "number", true],
  ["Tokens a second", "tokens_per_second", "number", true],
  ["Samples a second", "samples_per_second", "number", true],
  ["MFU", "utilization", "percent", true],
  ["Cost of an hour", "dollars_per_hour", "dollars", false],
  ["Cost of a million output tokens", "dollars_per_million_output_tokens", "dollars", false],
];

type Json = Record<string, unknown>;

const at = (report: Json, path: string) =>
  path.split(".").reduce<unknown>((part, key) => (part as Json | null)?.[key], report);
const isAbsent = (value: unknown) => value === null || value === undefined;

/** An overloaded server's wait only tells how long it was simulated, and one that does not fit serves nothing. */
const isMeaningless = (report: Json, path: string) =>
  path.startsWith("first_token.") ? report.overloaded : path === "capacity_requests_per_second" && !report.fits;

function table(titles: string[], rows: HTMLElement[][]) {
  const head = make("tr", {}, ...titles.map((title, index) => make("th", { className: index ? "" : "left" }, title)));
  const body = make("tbody", {}, ...rows.map((cells) => make("tr", {}, ...cells)));
  return make(
    "div",
    { className: "scroll" },
    make("table", { className: "comparison" }, make("thead", {}, head), body),
  );
}

function figureRows(reports: Json[]) {
  return FIGURES.flatMap(([title, path, format, moreIsBetter, factor = 1]) => {
    const values = reports.map((report) => (isMeaningless(report, path) ? null : at(report, path)));
    if (values.every(isAbsent)) return [];
    const [a, b] = values.map((value) => (isAbsent(value) ? Number.NaN : Number(value) * factor));
    const cells = [a, b].map((value) => make("td", {}, Number.isNaN(value) ? "–" : formats[format](value)));
    const change = Math.round((b / a - 1) * 100);
    const text = !Number.isFinite(change)
      ? ""
      : change >= 100
        ? `${rounded(b / a, 2)}×`
        : `${change > 0 ? "+" : ""}${change}%`;
    const tone = !change || !text ? "" : change > 0 === moreIsBetter ? "good" : "bad";
    return [[make("td", { className: "left" }, title), ...cells, make("td", { className: `change ${tone}` }, text)]];
  });
}

function settingRows(reports: Json[]) {
  const scenarios = reports.map((report) => (report.scenario ?? {}) as Json);
  const text = (value: unknown) =>
    isAbsent(value) ? "–" : typeof value === "object" ? JSON.stringify(value) : String(value);
  return [...new Set(scenarios.flatMap(Object.keys))].flatMap((flag) => {
    const [a, b] = scenarios.map((scenario) => text(scenario[flag]).replace(/^(\[\]|\{\})$/, "–"));
    return a === b ? [] : [[make("td", { className: "left name" }, flag), make("td", {}, a), make("td", {}, b)]];
  });
}

function side(name: string, answer: Answer, ...buttons: HTMLElement[]) {
  const content = contentOf(answer);
  const memory = partOf(content, "memory")?.querySelectorAll(".bar, .legend") ?? [];
  const title = make("h2", {}, make("span", { className: "badge" }, name), answer.title ?? "");
  const parts = [
    title,
    content.querySelector(".verdict") ?? "",
    ...content.querySelectorAll(".evidence, .warning"),
    ...memory,
  ];
  return make(
    "section",
    { className: "card side" },
    ...parts,
    commandBox(answer.line, false),
    make("div", { className: "tools" }, ...buttons),
  );
}

export function createCompareView(client: Client, change: Change) {
  const element = make("div", { className: "stack" });
  let latest: Answer | undefined;

  async function answerOf(line: string): Promise<Reply<Answer> | null> {
    const parsed = await client.ask("parse", { line });
    if (!parsed?.value) return parsed;
    if (isSearch(parsed.value)) return { error: { place: "", cause: "a search is not one setup", help: null } };
    return client.ask("answer", { question: parsed.value, depth: "verdict" });
  }

  async function show(against: string, answer: Answer) {
    latest = answer;
    const reply = await answerOf(against);
    if (!reply || latest !== answer) return;
    const keep = button("Keep this as A", () => change({ against: answer.line }, true));
    if (reply.error) return element.replaceChildren(faultOf(reply.error), side("B", answer, keep));
    const kept = reply.value;
    const swap = button("Swap A and B", () => {
      change({ against: answer.line });
      commands.open?.(kept.line);
    });
    const reports = [kept, answer].map(({ json }) => JSON.parse(json));
    const differences = settingRows(reports);
    const lead = differences.length
      ? "A is kept, and B follows the form."
      : "A is kept. Change anything in the form to make B.";
    element.replaceChildren(
      noteOf(lead),
      make("div", { className: "columns" }, side("A", kept, swap), side("B", answer, keep)),
      card("Figures", table(["", "A", "B", "B against A"], figureRows(reports))),
      differences.length ? card("What differs", table(["Setting, as resolved", "A", "B"], differences)) : "",
    );
  }

  return { element, show };
}
