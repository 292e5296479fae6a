"use strict";

// Text from data and models reaches the page only as text nodes.
//
// A key or click acts at once on the row that is on screen, or not at all. None is kept for later, when another row
// may be there.

const CAUSES = { p: "perception", r: "reasoning", n: "not_a_failure", b: "bad_question", u: "unclear" };
const MOVES = { ArrowRight: 1, j: 1, ArrowLeft: -1, k: -1 };
const FILTERS = ["source", "cause"];
// Nobody reads a row sooner than this, so an earlier key was meant for the row before.
const SETTLE_MS = 250;
const SLOW_MS = 600;

const token = new URLSearchParams(location.search).get("token") ?? "";
const state = {
  items: [],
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
const rowNumber = () => state.index + 1;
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

async function restart(signal) {
  Object.assign(state, { items: [], index: 0, total: 0 });
  showRow();
  const page = await load({}, signal);
  Object.assign(state, { items: page.items, total: page.total });
  say("model", page.model);
  if (byId("source").length === 1) byId("source").append(...page.sources.map((name) => new Option(name, name)));
  showRow();
}

async function move(step, signal) {
  if (step > 0 && !state.items[state.index + 1]) {
    state.items.push(...(await load({ after: current().sample_id }, signal)).items);
  }
  if (!state.items[state.index + step]) return `This is the ${step > 0 ? "last" : "first"} row.`;
  state.index += step;
  showRow();
}

// Never aborted: the page must learn whether it was saved.
async function save(cause) {
  const [item, name] = [current(), rowName()];
  const body = JSON.stringify({ sample_id: item.sample_id, cause });
  await request(address("label"), { method: "POST", body }, `The change to ${name} was not saved.`);
  const label = cause ? { cause, teacher: "person" } : item.opinions[0];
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

function opinion({ teacher, cause, subtype, evidence, facts, solution, probe_cause: probeCause }) {
  const verdict = spoken(cause) + (subtype ? ` (${spoken(subtype)})` : "");
  const parts = [element("p", {}, element("strong", {}, verdict), ` according to ${teacher}`)];
  if (evidence) parts.push(element("p", { className: "text" }, evidence));
  if (probeCause) parts.push(element("p", { className: "quiet" }, `Probing its facts points to ${probeCause}.`));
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
  await image.decode().catch(() => {});
}

let showings = 0;
async function showRow() {
  const [item, showing] = [current(), ++showings];
  Object.assign(byId("item"), { hidden: !item, ariaBusy: true, scrollTop: 0 });
  showControls();
  if (!item) return;

  const figures = Array.from({ length: item.images }, () => element("figure", {}));
  byId("images").replaceChildren(...(figures.length ? figures : ["This question has no image."]));
  const passRate = item.pass_rate === null ? null : `pass rate ${Math.round(100 * item.pass_rate)}%`;
  say("origin", [item.source, item.id ?? item.sample_id, passRate].filter(Boolean).join(" · "));
  say("question", item.question);
  byId("choices").replaceChildren(...item.choices.map((choice) => element("li", {}, choice)));
  say("gold", [item.answer, ...item.also_accepted].join(", or "));
  const response = [item.reasoning, item.response].filter(Boolean).join("\n\n") || "(empty)";
  byId("response").replaceChildren(...marked(response, item.opinions.find((each) => each.wrong_passage)?.wrong_passage));
  byId("opinions").replaceChildren(...item.opinions.map(opinion));

  await Promise.all(figures.map((figure, number) => showImage(item, number, figure)));
  await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
  if (showing === showings) byId("item").ariaBusy = false;
}

for (const [key, cause] of Object.entries(CAUSES)) {
  const button = element("button", { value: cause }, element("kbd", {}, key), spoken(cause));
  byId("take-back").before(button);
  byId("cause").lastElementChild.before(new Option(spoken(cause), cause));
}
// A list keeps the focus after a change, since the rest of a typed name would otherwise be taken for labels.
for (const id of FILTERS) byId(id).onchange = () => perform(restart);
byId("previous").onclick = () => onMove(-1);
byId("next").onclick = () => onMove(1);
byId("buttons").onclick = ({ target, detail: clicks }) => {
  const button = target.closest("button");
  if (!button) return;
  if (clicks) button.blur(); // Or Space, meant to scroll, would press it again.
  if (clicks > 1) return;
  if (button.value) onLabel(button.value);
  else onTakeBack();
};
document.onkeydown = (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("select, input")) {
    if (key === "Escape") target.blur();
  } else if (Object.hasOwn(MOVES, key)) onMove(MOVES[key]);
  else if (event.repeat) {
    // A held key would label row after row, as would a held Enter on a button.
    if (key === "Enter") event.preventDefault();
  } else if (Object.hasOwn(CAUSES, key)) onLabel(CAUSES[key]);
  else if (key === "x") onTakeBack();
};
perform(restart);
