"use strict";

// Text from data and models reaches the page only as text nodes.

const KEYS = { p: "perception", r: "reasoning", n: "not_a_failure", b: "bad_question", u: "unclear", x: null };
const MOVES = { ArrowRight: 1, j: 1, ArrowLeft: -1, k: -1 };
const token = new URLSearchParams(location.search).get("token") ?? "";
const state = { items: [], index: 0, total: 0 };

const byId = (id) => document.getElementById(id);
const spoken = (name) => name.replaceAll("_", " ");
const address = (path, parameters = {}) => `${path}?${new URLSearchParams({ token, ...parameters })}`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function notify(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

async function request(url, options) {
  const response = await fetch(url, options);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// One action at a time, so that a quick second key acts on the row that the first one led to.
let queue = Promise.resolve();
function act(action) {
  queue = queue.then(action).then(show, (error) => notify(`That did not work, and was not saved. ${error.message}`));
}

async function loadMore() {
  const after = state.items.at(-1)?.sample_id ?? "";
  const page = await request(address("items", { source: byId("source").value, cause: byId("cause").value, after }));
  if (!after) state.total = page.total;
  state.items.push(...page.items);
  byId("model").textContent = page.model;
  if (byId("source").length === 1) byId("source").append(...page.sources.map((name) => new Option(name, name)));
}

async function restart() {
  Object.assign(state, { items: [], index: 0 });
  await loadMore();
}

async function move(step) {
  if (state.index + step >= state.items.length) await loadMore();
  state.index = Math.max(0, Math.min(state.index + step, state.items.length - 1));
}

async function relabel(cause) {
  const item = state.items[state.index];
  if (!item) return;
  await request(address("label"), { method: "POST", body: JSON.stringify({ sample_id: item.sample_id, cause }) });
  const label = cause ? { cause, teacher: "person" } : item.opinions[0];
  Object.assign(item, { cause: label?.cause, teacher: label?.teacher });
  if (cause) await move(1);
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

function show() {
  const item = state.items[state.index];
  notify(item ? "" : "No failure matches these filters.");
  byId("item").hidden = !item;
  byId("place").textContent = item ? `${state.index + 1} of ${state.total}` : "0 of 0";
  byId("previous").disabled = state.index === 0;
  byId("next").disabled = state.index + 1 >= state.total;
  byId("current").textContent = !item ? "" : item.cause ? `Now ${spoken(item.cause)}, by ${item.teacher}` : "No label yet";
  for (const button of byId("buttons").children) button.setAttribute("aria-pressed", button.value === item?.cause);
  if (!item) return;

  const images = Array.from({ length: item.images }, (_, number) =>
    element("img", { src: address("image", { sample_id: item.sample_id, number }), alt: `Image ${number + 1}` }));
  byId("images").replaceChildren(...(images.length ? images : ["This question has no image."]));
  const passRate = item.pass_rate === null ? null : `pass rate ${Math.round(100 * item.pass_rate)}%`;
  byId("origin").textContent = [item.source, item.id ?? item.sample_id, passRate].filter(Boolean).join(" · ");
  byId("question").textContent = item.question;
  byId("choices").replaceChildren(...item.choices.map((choice) => element("li", {}, choice)));
  byId("gold").textContent = [item.answer, ...item.also_accepted].join(", or ");
  const response = [item.reasoning, item.response].filter(Boolean).join("\n\n") || "(empty)";
  byId("response").replaceChildren(...marked(response, item.opinions.find((each) => each.wrong_passage)?.wrong_passage));
  byId("opinions").replaceChildren(...item.opinions.map(opinion));
  byId("item").scrollTop = 0;
}

for (const [key, cause] of Object.entries(KEYS)) {
  const properties = { value: cause ?? "", onclick: () => act(() => relabel(cause)) };
  byId("buttons").append(element("button", properties, element("kbd", {}, key), cause ? spoken(cause) : "take mine back"));
  byId("cause").append(cause ? new Option(spoken(cause), cause) : new Option("unlabelled", "unlabelled"));
}
for (const id of ["source", "cause"]) {
  byId(id).onchange = ({ target }) => {
    target.blur();
    act(restart);
  };
}
byId("previous").onclick = () => act(() => move(-1));
byId("next").onclick = () => act(() => move(1));
document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.tagName === "SELECT") return;
  // A held key would relabel rows unseen.
  if (Object.hasOwn(KEYS, event.key) && !event.repeat) act(() => relabel(KEYS[event.key]));
  else if (Object.hasOwn(MOVES, event.key)) act(() => move(MOVES[event.key]));
};
act(restart);
