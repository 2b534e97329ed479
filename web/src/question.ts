// Reading and changing the flags of a question. A change gives a new one.

import type { Question, Setting } from "./protocol.ts";

export const has = (question: Question, flag: string) => question.flags.some(([name]) => name === flag);

export const valuesOf = (question: Question, flag: string) =>
  question.flags.filter(([name]) => name === flag).map(([, value]) => value ?? "");

export const settingOf = (question: Question, flag: string) => valuesOf(question, flag).at(-1) ?? "";

export const without = (question: Question, ...flags: string[]): Question => ({
  ...question,
  flags: question.flags.filter(([name]) => !flags.includes(name)),
});

/** A flag that was there keeps its place. An empty value leaves it out, and null turns a switch on. */
export function withFlag(question: Question, flag: string, ...values: (string | null)[]): Question {
  const place = question.flags.findIndex(([name]) => name === flag);
  const { flags } = without(question, flag);
  const given = values.filter((value) => value !== "").map((value): Setting => [flag, value]);
  return { ...question, flags: flags.toSpliced(place < 0 ? flags.length : place, 0, ...given) };
}

/** It tries many setups, and may take seconds. */
export const isSearch = (question: Question) =>
  ["plan", "sweep"].includes(question.command) || has(question, "cheapest");

/** A graph has its own sizes, and none of a language model's settings. */
export const isGraph = (model: string | null) => /\.(onnx|pt2|tflite|pb|pbtxt|meta)$/i.test(model ?? "");

/** Such a file fixes the type of each weight. */
export const isGguf = (model: string | null) => /\.gguf$/i.test(model ?? "");

/** It stands beside a `config.json`, and says how the weights are stored. */
export const isQuantizationFile = (name: string) => /^(hf_quant|quantize|quant)_config\.json$/.test(name);
