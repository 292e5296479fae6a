"use strict";

// Text from data and models reaches the page only as text nodes.
//
// A key or click acts at once on the row that is on screen, or not at all. None is kept for later, when another row
// may be there.

const CAUSES = { p: "perception", r: "reasoning", n: "not_a_failure", b: "bad_question", u: "unclear" };
const MOVES = { ArrowRight: 1, j: 1, ArrowLeft: -1, k: -1 };
const FILTERS = ["source", "cause", "reviewed"];
// Nobody reads a row sooner than this, so an earlier key was meant for the row before.
const SETTLE_MS = 250;
const SLOW_MS = 600;

const opened = new URLSearchParams(location.search);
const token = opened.get("token") ?? "";
const state = {
  // A stretch of the rows that match, with `start` others before it. A row stays here when its label stops matching,
  // so that the way back is the way that one came.
  items: [],
  start: 0,
  index: 0,
  total: 0,
  // The AbortController of the action under way.
  pending: null,
  // Whether the last action was a label that moved on from its row.
  movedOn: false,
};

const byId = (id) => document.getElementById(id);
const spoken = (name) => name.replaceAll("_", " ");
const address = (path, parameters = {}) => `${path}?${new URLSearchParams({ token, ...parameters })}`;
const filters = () => Object.fromEntries(FILTERS.map((id) => [id, byId(id).value]));
const current = () => state.items[state.index];
const rowNumber = () => state.start + state.index + 1;
const rowName = () => `row ${rowNumber()} (${current().id ?? current().sample_id})`;
const isMine = (item) => item?.teacher === "person";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function say(id, text) {
  byId(id).textContent = text;
}

// `failure` begins the message, so that it says what did not happen.
async function request(url, options, failure) {
  const response = await fetch(url, options).catch((error) => {
    throw options.signal?.aborted ? error : new Error(`${failure} Is "gpro-data review" still running?`);
  });
  if (!response.ok) throw new Error(`${failure} ${await response.text()}`);
  return response.json();
}

// Takes the place of any action that is still waiting for rows.
async function perform(action) {
  state.pending?.abort();
  const { signal } = (state.pending = new AbortController());
  state.movedOn = false;
  say("notice", "");
  const slow = setTimeout(() => {
    say("notice", "Waiting for the workspace; another program may have it open. Keys and buttons do nothing meanwhile.");
    showControls();
  }, SLOW_MS);
  const problem = await action(signal).catch((error) => (error.name === "AbortError" ? undefined : error.message));
  clearTimeout(slow);
  if (signal.aborted) return problem && say("saved", problem); // A failed save must still be told.
  state.pending = null;
  say("notice", problem ?? (current() ? "" : "No failure matches these filters."));
  showControls();
}

function load(parameters, signal) {
  return request(address("items", { ...filters(), ...parameters }), { signal }, "The rows could not be loaded.");
}

function offerSources(names) {
  const offered = Array.from(byId("source").options, (option) => option.value);
  byId("source").append(...names.filter((name) => !offered.includes(name)).map((name) => new Option(name, name)));
}

function showPage({ items, start, total, model, sources }) {
  Object.assign(state, { items, start, total, index: 0 });
  say("model", model);
  offerSources(sources);
  showRow();
}

async function restart(signal, row = "") {
  Object.assign(state, { items: [], start: 0, index: 0, total: 0 });
  showRow();
  const page = await load({ row }, signal);
  showPage(page);
  if (row && current() && !page.found) return "The row in the address no longer matches these filters. This is another.";
}

// Digits are a row's number, so an id made of digits is given as "id 17".
async function jump(text, signal) {
  const number = /^\d+$/.test(text) ? Number(text) : null;
  if (number === null) {
    const row = text.replace(/^id\s+/, "");
    const page = await load({ row }, signal);
    return page.found ? showPage(page) : `No failure with the id ${row} matches these filters.`;
  }
  if (number < 1 || number > state.total) return `There is no row ${text}. For a row with that id, type "id ${text}".`;
  if (!state.items[number - state.start - 1]) return showPage(await load({ number }, signal));
  state.index = number - state.start - 1;
  showRow();
}

async function move(step, signal) {
  if (!state.items[state.index + step]) {
    const { items, start, total } = await load({ [step > 0 ? "after" : "before"]: current().sample_id }, signal);
    if (step > 0) {
      state.total = state.start + state.items.length + total - start;
      state.items.push(...items);
    } else {
      state.total += start + items.length - state.start;
      Object.assign(state, { items: [...items, ...state.items], start, index: items.length });
    }
  }
  if (!state.items[state.index + step]) return `This is the ${step > 0 ? "last" : "first"} row.`;
  state.index += step;
  showRow();
}

// The label that holds without the person's, as the view `causes` chooses it.
function modelsLabel(item) {
  const opinion = item.opinions.find((each) => each.counts);
  const isOverruled = ["perception", "reasoning"].includes(opinion?.probe_cause) && opinion.probe_cause !== opinion.cause;
  return isOverruled ? { cause: opinion.probe_cause, teacher: "probe" } : opinion;
}

// Never aborted: the page must learn whether it was saved.
async function save(cause) {
  const [item, name] = [current(), rowName()];
  const body = JSON.stringify({ sample_id: item.sample_id, cause });
  await request(address("label"), { method: "POST", body }, `The change to ${name} was not saved.`);
  const label = cause ? { cause, teacher: "person" } : modelsLabel(item);
  Object.assign(item, { cause: label?.cause, teacher: label?.teacher });
  say("saved", cause ? `Saved ${name} as ${spoken(cause)}.` : `Took your label off ${name}.`);
}

async function labelAndMoveOn(cause, signal) {
  const item = current();
  await save(cause);
  signal.throwIfAborted();
  const problem = await move(1, signal);
  state.movedOn = current() !== item;
  return problem;
}

async function returnToLabelled(signal) {
  await move(-1, signal);
  return `This is ${rowName()}, which you labelled. Press x again to take that label back.`;
}

// With the focus on the row, Space and Page Down scroll it.
function leaveControl(control) {
  control.blur();
  byId("item").focus({ preventScroll: true });
}

function onMove(step) {
  if (!state.pending && current()) perform((signal) => move(step, signal));
}

function onChange(action) {
  if (state.pending || !current()) return;
  if (byId("item").ariaBusy === "false") perform(action);
  else say("notice", `Nothing was saved for ${rowName()}, which had only just appeared.`);
}

function onLabel(cause) {
  onChange((signal) => labelAndMoveOn(cause, signal));
}

function onTakeBack() {
  if (state.movedOn) perform(returnToLabelled);
  else onChange(async () => (isMine(current()) ? save(null) : "You have not labelled this row."));
}

function marked(text, passage) {
  const start = passage ? text.indexOf(passage) : -1;
  if (start < 0) return [text];
  return [text.slice(0, start), element("mark", {}, passage), text.slice(start + passage.length)];
}

function opinion({ teacher, cause, subtype, evidence, facts, solution, verdict: audit, ...probed }) {
  const verdict = spoken(cause) + (subtype ? ` (${spoken(subtype)})` : "");
  const doubt = audit === "failed" ? ", which is no better than guessing" : "";
  const parts = [element("p", {}, element("strong", {}, verdict), ` according to ${teacher}${doubt}`)];
  if (evidence) parts.push(element("p", { className: "text" }, evidence));
  if (probed.probe_cause) {
    const found = `Putting its facts to the student gives ${probed.probe_cause}. ${probed.probe_evidence ?? ""}`;
    parts.push(element("p", { className: "quiet text" }, found));
  }
  if (facts?.length) {
    const lines = facts.map(({ question, answer }) => element("li", {}, `${question} `, element("strong", {}, answer)));
    parts.push(element("h2", {}, "Facts needed"), element("ul", {}, ...lines));
  }
  if (solution) parts.push(element("h2", {}, "Its solution"), element("p", { className: "text" }, solution));
  return element("article", {}, ...parts);
}

function showControls() {
  const item = current();
  say("place", item ? `${rowNumber()} of ${state.total}` : "0 of 0");
  say("current", !item ? "" : item.cause ? `Now ${spoken(item.cause)}, by ${isMine(item) ? "you" : item.teacher}` : "No label yet");
  say("take-back-text", state.movedOn ? `back to row ${rowNumber() - 1}` : "take mine back");
  for (const button of byId("buttons").querySelectorAll("[value]")) button.ariaPressed = button.value === item?.cause;
  // Not `disabled`, which would take the focus from someone who uses Tab.
  for (const button of byId("buttons").children) button.ariaDisabled = !item || Boolean(state.pending);
  byId("previous").ariaDisabled = rowNumber() === 1;
  byId("next").ariaDisabled = rowNumber() >= state.total;
}

async function showImage(item, number, figure) {
  const image = element("img", { src: address("image", { sample_id: item.sample_id, number }), alt: `Image ${number + 1}` });
  figure.append(image);
  try {
    await image.decode();
  } catch {
    if (!image.isConnected) return;
    // An <img> does not pass on what the server said, so it is asked again.
    const reason = await fetch(image.src).then(
      (response) => (response.ok ? "the browser could not read it" : response.text()),
      () => '"gpro-data review" did not answer',
    );
    figure.replaceChildren(element("p", { className: "missing text" }, `${image.alt} cannot be shown (${reason}).`));
  }
}

function keepInAddress() {
  const kept = Object.entries({ ...filters(), row: current()?.sample_id }).filter(([, value]) => value);
  history.replaceState(null, "", address("", Object.fromEntries(kept)));
}

let showings = 0;
async function showRow() {
  const [item, showing] = [current(), ++showings];
  Object.assign(byId("item"), { hidden: !item, ariaBusy: true, scrollTop: 0 });
  showControls();
  if (!item) return;
  if (document.activeElement === document.body) byId("item").focus({ preventScroll: true });

  const figures = Array.from({ length: item.images }, () => element("figure", {}));
  byId("images").replaceChildren(...(figures.length ? figures : ["This question has no image."]));
  const passRate = item.pass_rate === null ? null : `pass rate ${Math.round(100 * item.pass_rate)}%`;
  say("origin", [item.source, item.id ?? item.sample_id, passRate, item.habit].filter(Boolean).join(" · "));
  say("question", item.question);
  byId("choices").replaceChildren(...item.choices.map((choice) => element("li", {}, choice)));
  say("gold", [item.answer, ...item.also_accepted].join(", or "));
  const response = [item.reasoning, item.response].filter(Boolean).join("\n\n") || "(empty)";
  byId("response").replaceChildren(...marked(response, item.opinions.find((each) => each.wrong_passage)?.wrong_passage));
  byId("opinions").replaceChildren(...item.opinions.map(opinion));

  await Promise.all(figures.map((figure, number) => showImage(item, number, figure)));
  await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
  if (showing !== showings) return;
  byId("item").ariaBusy = false;
  keepInAddress(); // Not sooner: browsers limit how often it may change, and a held arrow key would pass that.
}

for (const [key, cause] of Object.entries(CAUSES)) {
  const button = element("button", { value: cause }, element("kbd", {}, key), spoken(cause));
  byId("take-back").before(button);
  byId("cause").lastElementChild.before(new Option(spoken(cause), cause));
}
// A list keeps the focus after a change, since the rest of a typed name would otherwise be taken for labels.
for (const id of FILTERS) {
  byId(id).onchange = () => {
    perform(restart);
    keepInAddress();
  };
}
byId("jump").onkeydown = ({ key, target }) => {
  const text = target.value.trim();
  if (key !== "Enter" || !text) return;
  target.value = "";
  leaveControl(target);
  perform((signal) => jump(text, signal));
};
byId("previous").onclick = () => onMove(-1);
byId("next").onclick = () => onMove(1);
byId("buttons").onclick = ({ target, detail: clicks }) => {
  const button = target.closest("button");
  if (!button) return;
  if (clicks) leaveControl(button); // Or Space, meant to scroll, would press it again.
  if (clicks > 1) return;
  if (button.value) onLabel(button.value);
  else onTakeBack();
};
document.onkeydown = (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("select, input")) {
    if (key === "Escape") leaveControl(target);
  } else if (Object.hasOwn(MOVES, key)) onMove(MOVES[key]);
  else if (event.repeat) {
    // A held key would label row after row, as would a held Enter on a button.
    if (key === "Enter") event.preventDefault();
  } else if (Object.hasOwn(CAUSES, key)) onLabel(CAUSES[key]);
  else if (key === "x") onTakeBack();
  else if (key === "g") {
    event.preventDefault();
    byId("jump").focus();
  }
};

offerSources([opened.get("source") ?? ""]);
for (const id of FILTERS) byId(id).value = opened.get(id) ?? "";
perform((signal) => restart(signal, opened.get("row") ?? ""));
