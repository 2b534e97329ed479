// The answer for one setup: its report page, with fixes as buttons, its commands, and the charts on request.

import { catalogue } from "./catalogue.ts";
import type { Client } from "./client.ts";
import { card, contentOf, faultOf, noteOf, partOf } from "./elements.ts";
import type { Answer, Question } from "./protocol.ts";
import { has, withFlag } from "./question.ts";

/** Long enough for the next key of a number. */
export const MILLISECONDS_BEFORE_SLOW_WORK = 200;

function fixesAsButtons(content: ParentNode) {
  for (const fix of content.querySelectorAll(".fix")) {
    const [change, effect, line] = [".subject", ".text", ".command"].map(
      (part) => fix.querySelector(part)?.textContent ?? "",
    );
    const apply = () => commands.open?.(line);
    const parts = [make("b", {}, change), make("small", {}, effect), make("span", { className: "action" }, "Apply")];
    fix.replaceWith(make("button", { type: "button", className: "fix-button", onclick: apply }, ...parts));
  }
}

/** A flag that a guess or a warning names leads to its field. */
function flagsAsLinks(content: ParentNode, { command }: Question, reveal: (flag: string) => void) {
  const isKnown = (word: string) => catalogue.flags[command]?.some(({ name }) => word === `--${name}`);
  const link = (word: string) =>
    Object.assign(
      button(word, () => reveal(word.slice(2))),
      { className: "link" },
    );
  for (const text of [...content.querySelectorAll(".prose")].flatMap((prose) => [...prose.childNodes])) {
    if (!(text instanceof Text)) continue;
    text.replaceWith(...text.data.split(/(--[a-z-]+)/).map((piece) => (isKnown(piece) ? link(piece) : piece)));
  }
}

/** An answer's content, which ends with its command, and then the settings and guesses that it rests on. */
export function arranged(answer: Answer): DocumentFragment {
  const content = contentOf(answer);
  const box = commandBox(answer.line, false);
  box.querySelector(".buttons")?.prepend(copyButton(() => answer.json, "Copy the JSON"));
  const [guesses, chips] = [partOf(content, "guesses"), content.querySelector(".chips")];
  if (chips) guesses?.querySelector("h2")?.after(chips);
  const command = Object.assign(card("Ask dryfit the same from a terminal", box), { id: "command" });
  content.append(command, content.querySelector(".launch") ?? "", guesses ?? "");
  return content;
}

/** `background` adds what takes longer than the verdict: the fixes or the launch line, and the charts. */
export function createAnswerView(background: Client, reveal: (flag: string) => void) {
  const [element, charts] = [make("div", { className: "stack" }), make("div")];
  const about = make("small", {}, "memory over time, the timeline and the kernels");
  const summary = make("summary", {}, "Look inside one step", about);
  const inside = make("details", { id: "inside", ontoggle: () => deepen() }, summary, charts);
  const launch = make("div", { id: "launch" });
  const report = make("div", { className: "stack" });
  let question: Question | undefined;
  let [lacksFixes, lacksLaunch, timer] = [false, false, 0];
  element.append(report, inside);

  function draw(asked: Question, answer: Answer, isComplete: boolean) {
    const content = arranged(answer);
    content.querySelector(".verdict")?.remove();
    fixesAsButtons(content);
    flagsAsLinks(content, asked, reveal);
    const gap = isComplete ? null : content.querySelector(".no-fixes");
    lacksFixes = gap !== null;
    if (gap) {
      // The last fixes keep their place meanwhile, so that the page does not jump.
      const waiting = partOf(report, "fixes") ?? noteOf("Looking for changes that fit…");
      gap.replaceWith(Object.assign(waiting, { inert: true, ariaBusy: "true" }));
      Object.assign(content.querySelector("#command") ?? {}, { inert: true });
    }
    lacksLaunch = !isComplete && !lacksFixes && !has(asked, "launch") && ["run", "serving"].includes(asked.command);
    if (lacksLaunch) content.querySelector("#command")?.after(Object.assign(launch, { inert: true, ariaBusy: "true" }));
    bringToLife(content);
    report.replaceChildren(content);
  }

  /** Where a stack has no launch line, a new warning says why. */
  function drawLaunch(answer?: Answer) {
    const content = answer && contentOf(answer);
    const warningsIn = (root?: ParentNode) =>
      [...(root?.querySelectorAll("p.warning, .warning p") ?? [])].map((each) =>
        each.textContent.replace("Warning: ", ""),
      );
    const reason = warningsIn(content).find((text) => !warningsIn(report).includes(text));
    launch.replaceChildren(content?.querySelector(".launch") ?? (reason ? noteOf(`No launch line: ${reason}`) : ""));
    bringToLife(launch);
    [lacksLaunch, launch.inert, launch.ariaBusy] = [false, false, null];
  }

  async function deepen() {
    const asked = question;
    if (!asked || !element.isConnected) return;
    background.cancel();
    if (lacksFixes) {
      const reply = await background.ask("answer", { question: asked, depth: "fixes" });
      if (!reply || asked !== question) return;
      if (reply.value) draw(asked, reply.value, true);
      else report.querySelector("[aria-busy]")?.replaceWith(faultOf(reply.error));
    }
    if (lacksLaunch) {
      const reply = await background.ask("answer", { question: withFlag(asked, "launch", null), depth: "verdict" });
      if (!reply || asked !== question) return;
      drawLaunch(reply.value);
    }
    if (!inside.open || inside.hidden) return;
    if (!charts.firstChild) charts.append(noteOf("Drawing…"));
    const reply = await background.ask("answer", { question: asked, depth: "charts" });
    if (!reply || asked !== question) return;
    charts.className = "";
    charts.replaceChildren(
      reply.error ? faultOf(reply.error) : (contentOf(reply.value).querySelector(".charts") ?? ""),
    );
    bringToLife(charts);
  }

  function show(asked: Question, answer: Answer) {
    question = asked;
    draw(asked, answer, false);
    [inside.hidden, charts.className] = [asked.command !== "run", "stale"];
    clearTimeout(timer);
    timer = window.setTimeout(deepen, MILLISECONDS_BEFORE_SLOW_WORK);
  }

  return { element, show };
}
