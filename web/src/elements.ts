// Small pieces that several views share. `make` and the widgets are those of the report pages.

import type { Answer, Fault } from "./protocol.ts";

export function byId<Kind extends HTMLElement = HTMLElement>(id: string): Kind {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element as Kind;
}

export const noteOf = (...children: Child[]) => make("p", { className: "note prose" }, ...children);

export const card = (title: string, ...children: Child[]) =>
  make("section", { className: "card" }, make("h2", {}, title), ...children);

/** Backticks mark code. */
export const prose = (text: string): Child[] =>
  text.split(/`([^`]*)`/).map((piece, index) => (index % 2 ? make("code", {}, piece) : piece));

export const causeOf = ({ place, cause }: Fault) => (place ? `${place}: ${cause}` : cause);

/** dryfit's own error: the place, the cause and the fix. */
export const faultOf = (fault: Fault) =>
  make(
    "div",
    { className: "fault prose", role: "alert" },
    make("p", {}, ...prose(causeOf(fault))),
    make("p", { className: "help", hidden: !fault.help }, ...prose(fault.help ?? "")),
  );

/** The content of an answer's report page. The engine's templates have escaped all text in it. */
export function contentOf(answer: Answer): DocumentFragment {
  const { content } = make("template", { innerHTML: answer.html ?? "" });
  return document.importNode(content, true);
}

/** A section, by the name that `blocks::part` gives it. */
export const partOf = (content: ParentNode, part: "fixes" | "guesses" | "memory" | "results") =>
  content.querySelector<HTMLElement>(`[data-part="${part}"]`);
