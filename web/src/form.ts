// The form: the job, the model, the hardware, the settings that matter, and all the others.

import { catalogue, joinCluster, splitCluster } from "./catalogue.ts";
import { files } from "./client.ts";
import { byId, causeOf, faultOf } from "./elements.ts";
import { type Control, type Edit, fieldControl, fileButton, flagControl, type OpenFiles } from "./fields.ts";
import { JOBS, type Job, jobOf, startOf } from "./jobs.ts";
import { type Entry, picker } from "./picker.ts";
import type { Fault, Question } from "./protocol.ts";
import { has, isGguf, isGraph, isQuantizationFile, settingOf, valuesOf, withFlag } from "./question.ts";
import type { Change, State } from "./state.ts";

const natural = new Intl.Collator("en", { numeric: true }).compare;
const hourly = (dollars: number | null) => (dollars === null ? "" : ` · ${formats.dollars(dollars)}/h`);

const modelEntries = (): Entry[] => [
  ...[...files.keys()].map((name) => ({ name, detail: "your file" })),
  ...catalogue.models
    .toSorted((a, b) => natural(a.name, b.name))
    .map(({ name, parameters, active_parameters: active }) => ({
      name,
      detail: formats.number(parameters) + (active < parameters ? ` · ${formats.number(active)} active` : ""),
    })),
];

const deviceEntries = (): Entry[] => [
  ...catalogue.devices.map(({ name, capacity_bytes: bytes, dollars_per_hour: dollars }) => ({
    name,
    detail: (bytes === null ? "" : formats.bytes(bytes)) + hourly(dollars),
  })),
  ...catalogue.instances.map(({ name, count, device, dollars_per_hour: dollars }) => ({
    name,
    detail: `${count} × ${device}${hourly(dollars)}`,
  })),
];

/** A model of another kind starts afresh, since the settings of the last would be errors. */
function withModel({ question, job }: State, model: string): Question {
  const isAlike = isGraph(model) === isGraph(question.model) && isGguf(model) === isGguf(question.model);
  return isAlike
    ? { ...question, model: model || null }
    : startOf(job, model, settingOf(question, "cluster") || undefined);
}

async function isRecipe(file: File) {
  if (/\.ya?ml$/i.test(file.name)) return true;
  return /\.json$/i.test(file.name) && /"(zero_optimization|model_name_or_path)"/.test(await file.slice(0, 1e5).text());
}

export function createForm(current: () => State, change: Change, open: (file: File) => Promise<Fault | undefined>) {
  const [main, others] = [byId("fields"), byId("flags")];
  const [more, filter] = [byId<HTMLDetailsElement>("more"), byId<HTMLInputElement>("find-flag")];
  /** Each job keeps its settings while another is shown. */
  const remembered = new Map<Job, Question>();
  let [fields, flags]: Control[][] = [[], []];
  let [layout, lastEdited, resolved]: [string, string, Record<string, unknown>] = ["", "model", {}];

  const edit: Edit = (flag, values) => {
    lastEdited = flag;
    change({ question: withFlag(current().question, flag, ...values) });
  };

  const openFiles: OpenFiles = async (given, flag) => {
    const sorted = given.toSorted((a, b) => natural(a.name, b.name));
    for (const file of sorted) {
      const fault = await open(file);
      if (!fault) continue;
      showFault(fault, flag);
      return undefined;
    }
    return sorted[0]?.name;
  };

  /** Takes a model, the shards of one, or the recipes of a training run. */
  async function takeFiles(given: File[]) {
    const name = await openFiles(given, "model");
    if (!name) return;
    lastEdited = "model";
    if (isQuantizationFile(name)) return change({});
    const { question, job } = current();
    const words = [question.model, ...question.flags.map(([, value]) => value)];
    // The question names it already, as a shared link does.
    if (words.some((word) => given.some((file) => word && splitCluster(word)[1] === file.name))) return change({});
    const recipes = (await Promise.all(given.map(async (file) => ((await isRecipe(file)) ? [file.name] : [])))).flat();
    const model = given.find((file) => !recipes.includes(file.name))?.name;
    const cluster = settingOf(question, "cluster") || job.cluster;
    if (recipes.length) {
      const from = withFlag(
        { command: "run", model: model ?? null, flags: [["cluster", cluster]] },
        "from",
        ...recipes,
      );
      return change({ question: from, job: jobOf(from) }, true);
    }
    if (/\.toml$/i.test(name)) return change({ question: { command: job.command, model: name, flags: [] } }, true);
    // Such a file is made to be run.
    const next = (isGguf(name) || isGraph(name)) && job.key !== "serve" ? JOBS[JOBS.length - 1] : job;
    change({ question: next === job ? withModel(current(), name) : startOf(next, name, cluster), job: next }, true);
  }

  function chooseJob(next: Job) {
    const { question, job } = current();
    remembered.set(job, question);
    const [cluster, earlier] = [settingOf(question, "cluster"), remembered.get(next)];
    // Hardware that the user chose comes along.
    const start = startOf(next, question.model, cluster && cluster !== job.cluster ? cluster : undefined);
    change({ job: next, question: earlier?.model === question.model ? earlier : start }, true);
  }

  const radios = JOBS.map((job) =>
    make("input", { type: "radio", name: "job", value: job.key, onchange: () => chooseJob(job) }),
  );
  byId("jobs").append(
    ...JOBS.map((job, index) =>
      make("label", {}, radios[index], make("b", {}, job.title), make("small", {}, job.about)),
    ),
  );

  const model = picker("model", modelEntries, (name) => {
    lastEdited = "model";
    change({ question: withModel(current(), name) });
  });
  const modelField = byId("model-field");
  modelField.querySelector(".caption")?.append(fileButton("Open a file", takeFiles));
  modelField.querySelector("small")?.before(model.element);

  const count = make("input", {
    id: "count",
    inputMode: "numeric",
    ariaLabel: "How many",
    placeholder: "1",
    autocomplete: "off",
  });
  const editCluster = (name: string) => edit("cluster", [name && joinCluster(count.value.trim(), name)]);
  const device = picker("device", deviceEntries, editCluster);
  count.oninput = () => /^\d*$/.test(count.value.trim()) && editCluster(device.input.value.trim());
  const clusterField = byId("cluster-field");
  const takeCluster = async (given: File[]) => {
    const name = await openFiles(given, "cluster");
    if (name) edit("cluster", [name]);
  };
  clusterField.querySelector(".caption")?.append(fileButton("Open a cluster file", takeCluster));
  clusterField.append(make("div", { className: "count-and-device" }, count, "×", device.element));

  function layOut({ question, job }: State) {
    const known = catalogue.flags[question.command] ?? [];
    const listed = (isGraph(question.model) ? job.graphFields : job.fields).filter((field) =>
      known.some((flag) => flag.name === field.flag),
    );
    fields = listed.map((field) => fieldControl(field, edit));
    main.replaceChildren(...fields.map((control) => control.element));
    const offered = known.filter((flag) => !["download", "launch"].includes(flag.name));
    flags = offered.map((flag) => flagControl(flag, edit, openFiles));
    const groups = [...new Set(offered.map((flag) => flag.heading))].map((heading) => {
      const own = flags.filter((_, index) => offered[index].heading === heading);
      return make("fieldset", {}, make("legend", {}, heading ?? "Other"), ...own.map((control) => control.element));
    });
    others.replaceChildren(...groups);
    filterFlags();
  }

  function filterFlags() {
    const words = filter.value.toLowerCase().split(/\s+/);
    for (const { element } of flags)
      element.hidden = !words.every((word) => element.textContent.toLowerCase().includes(word));
  }
  filter.oninput = filterFlags;

  function resolvedText(flag: string) {
    const help = catalogue.flags[current().question.command]?.find(({ name }) => name === flag)?.help;
    const value = resolved[flag] ?? /\[default: (\w+)\]/.exec(help ?? "")?.[1];
    return value === null || value === undefined || typeof value === "object" ? "" : String(value);
  }

  /** Settings that are given and out of sight, so that none is forgotten. */
  function showHidden(question: Question) {
    const inSight = ["cluster", "train", ...fields.map((control) => control.flag)];
    const names = new Set(question.flags.map(([name]) => name).filter((name) => !inSight.includes(name)));
    const chips = [...names].map((name) => {
      const text = [`--${name}`, ...valuesOf(question, name)].join(" ").trim();
      return make(
        "button",
        { type: "button", className: "chip", ariaLabel: `Remove ${text}`, onclick: () => edit(name, []) },
        text,
      );
    });
    byId("given").replaceChildren(...chips);
  }

  function show() {
    const state = current();
    const { question, job } = state;
    const wanted = [job.key, question.command, isGraph(question.model)].join();
    if (wanted !== layout) {
      [layout, resolved] = [wanted, {}];
      layOut(state);
    }
    radios[JOBS.indexOf(job)].checked = true;
    model.show(question.model ?? "");
    byId("config-hint").hidden = question.model !== "config.json" || [...files.keys()].some(isQuantizationFile);
    model.input.placeholder = resolvedText("model") || "Search the models";
    const [devices, name] = splitCluster(settingOf(question, "cluster"));
    if (name && (count.value.trim() || "1") !== devices) count.value = devices;
    device.show(name);
    device.input.placeholder = resolvedText("cluster") || "Search the devices";
    for (const control of more.open ? [...fields, ...flags] : fields)
      control.show(question, resolvedText(control.flag));
    showHidden(question);
  }
  more.ontoggle = show;

  /** The flag that an error is about: one that it names, or else the one that was just changed. */
  function flagAt(fault: Fault) {
    const { question } = current();
    const named = (text: string) => [...text.matchAll(/--([a-z-]+)/g)].map((match) => match[1]);
    const [inCause, inHelp] = [named(causeOf(fault)), named(fault.help ?? "")];
    if (inCause.length) return inCause.includes(lastEdited) ? lastEdited : inCause[0];
    if (fault.place.startsWith(question.model ?? "\n") && !inHelp.includes(lastEdited)) return "model";
    return (
      question.flags.find(([, value]) => value && value.length > 2 && causeOf(fault).includes(value))?.[0] ?? lastEdited
    );
  }

  function showFault(fault?: Fault, flag = fault && flagAt(fault)) {
    for (const old of byId("form").querySelectorAll(".fault")) old.remove();
    for (const input of byId("form").querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
    if (!fault) return;
    const fixed = [
      { flag: "model", element: modelField },
      { flag: "cluster", element: clusterField },
    ];
    const own = [...fixed, ...fields, ...(more.open ? flags : [])].filter((control) => control.flag === flag);
    const beside =
      own.find(({ element }) => element.contains(document.activeElement)) ?? own.find(({ element }) => !element.hidden);
    for (const input of beside?.element.querySelectorAll("input, select") ?? []) input.ariaInvalid = "true";
    // It takes a line of its own, under both of two fields that stand side by side.
    (beside?.element ?? byId("given")).after(faultOf(fault));
  }

  return {
    show,
    showFault,
    takeFiles,
    /** Opens the list of all settings at one of them. */
    reveal(flag: string) {
      [more.open, filter.value] = [true, `--${flag}`];
      filterFlags();
      show();
      flags
        .find((control) => control.flag === flag)
        ?.element.querySelector<HTMLElement>(".values input")
        ?.focus();
    },
    /** Every setting as the engine resolved it, to stand in the fields that are empty. */
    showResolved(question: Question, scenario: Record<string, unknown>) {
      resolved = Object.fromEntries(Object.entries(scenario).filter(([flag]) => !has(question, flag)));
      show();
    },
  };
}
