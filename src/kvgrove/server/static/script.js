// Prompts are other people's text: they reach the page as text nodes, never as markup.

const POLL_MILLISECONDS = 1000;
const TYPING_MILLISECONDS = 200;
const PATIENCE_MILLISECONDS = { "page/state": 4000, "page/match": 30000 };
const DEEP = 8; // From this depth on the indent is hard to judge, so rows say their level.
const PROMPT_FIELDS = [
  "prompt",
  "messages",
  "tools",
  "chat_template_kwargs",
  "reasoning_effort",
  "add_generation_prompt",
  "continue_final_message",
];
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;
const TIERS = { disk: "the disk tier", shared: "the shared store" };

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const percent = (part, whole) => `${whole ? (100 * part) / whole : 0}%`;

// A server without keys prints a token in the page's address. A key is kept in memory only.
const token = new URLSearchParams(location.search).get("token") ?? "";
let apiKey = token;
let tiers = ""; // In words.

class Refused extends Error {
  constructor(status, { message, code }) {
    super(message);
    Object.assign(this, { status, code });
  }
}

async function ask(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: apiKey ? { Authorization: `Bearer ${apiKey}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MILLISECONDS[path]),
  });
  const answer = await response.json();
  if (!response.ok) throw new Refused(response.status, answer.error);
  return answer;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Changes only the end that differs, so that a selection lasts. Returns whether there was one.
function setText(target, text) {
  const node = target.firstChild ?? target.appendChild(new Text());
  if (node.data === text) return false;
  let same = 0;
  while (same < text.length && node.data[same] === text[same]) same++;
  node.replaceData(same, node.length, text.slice(same));
  return true;
}

// The turns of a chat go from left to right, whatever script they are written in.
const directionOf = (text) => (/\n|<\S+>|\[\/?[A-Z_]+\]/.test(text) ? "ltr" : "auto");

function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = bytes ? Math.min(Math.floor(Math.log10(bytes) / 3), units.length - 1) : 0;
  const value = bytes / 1000 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${units[power]}`;
}

// The figures

function drawFigures(state) {
  const { prompt_tokens: asked, cached_tokens: cached } = state;
  const tierHits = Object.entries(state.tier_hits);
  tiers = tierHits.map(([tier]) => TIERS[tier]).join(" or ");
  const texts = {
    model: state.model,
    reused: asked ? `${Math.floor((100 * cached) / asked)}%` : "–",
    "reused-note": `${count(cached)} of ${count(asked)}`,
    memory: size(state.memory_used),
    "memory-note": `of ${size(state.memory_limit)}`,
    tiers: tierHits
      .filter(([, hits]) => hits)
      .map(([tier, hits]) => `${count(hits)} tokens read from ${TIERS[tier]}.`)
      .join(" "),
    queued: count(state.queued),
    "queued-note": state.queued === 1 ? "sequence" : "sequences",
    "empty-note": tiers
      ? `Nothing is in memory yet, but ${tiers} may hold earlier prompts. Send this twice:`
      : "Nothing is cached yet. Send this twice, and watch the second one hit:",
    example: exampleRequest(state.has_chat_template),
  };
  for (const [id, text] of Object.entries(texts)) setText(byId(id), text);
  byId("reused-bar").style.width = percent(cached, asked);
  byId("memory-bar").style.width = percent(state.memory_used, state.memory_limit);
  for (const option of byId("kind").options) {
    option.disabled = option.value !== "text" && !state.has_chat_template;
  }
  if (byId("kind").selectedOptions[0].disabled) byId("kind").value = "text";
}

function exampleRequest(isChat) {
  const [path, body] = isChat
    ? ["v1/chat/completions", { messages: [{ role: "user", content: "Name three trees." }] }]
    : ["v1/completions", { prompt: "Three kinds of tree are" }];
  const key = apiKey !== token ? ' -H "Authorization: Bearer YOUR_KEY"' : "";
  const json = JSON.stringify({ ...body, max_tokens: 32 });
  return `curl ${new URL(path, location.href)}${key} -d '${json}'`;
}

// The tree. A row lasts as long as its branch, and keeps its place among the others, so that
// focus, selections and clicks survive while requests arrive.

const rows = new Map(); // By key: its `tr`, its `text`, and the `rank` at which it first showed.
let nextRank = 0;
let drawn = "";
let isPressed = false;

// Gives each branch its key and rank, and sorts siblings by rank. One that has split off from
// its parent takes the rank of the rows that now hang from it.
function arrange(branches, replica) {
  for (const branch of branches) {
    branch.key = `${branch.replica ?? replica} ${branch.id}`;
    arrange(branch.children, branch.replica ?? replica);
    const own = rows.get(branch.key)?.rank;
    branch.rank = own ?? Math.min(nextRank++, ...branch.children.map((child) => child.rank));
  }
  branches.sort((first, second) => first.rank - second.rank);
}

// Yields the rows from top to bottom. `guides` names the line to draw at each depth.
function* flatten(parent, start, lines) {
  const more = parent.omitted ? [{ key: `${parent.key} more`, more: parent.omitted }] : [];
  const siblings = [...parent.children, ...more];
  for (const [index, branch] of siblings.entries()) {
    const isLast = index === siblings.length - 1;
    yield { ...branch, start, guides: start ? [...lines, isLast ? "last" : "fork"] : [] };
    const below = start ? [...lines, isLast ? "blank" : "line"] : [];
    if (!branch.more) yield* flatten(branch, start + branch.tokens, below);
  }
}

function newRow({ more, rank }) {
  if (more) {
    const lead = element("div", "lead", element("span", "guides"), element("span", "more"));
    return { tr: element("tr", "", element("td", "", lead)) };
  }
  const row = { tr: byId("row").content.firstElementChild.cloneNode(true), rank };
  const button = row.tr.querySelector("button");
  button.onclick = (event) => {
    const selection = getSelection();
    if (event.detail && !selection.isCollapsed && button.contains(selection.anchorNode)) return;
    button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") !== "true");
    drawText(row);
  };
  return row;
}

function drawText({ tr, text }) {
  const button = tr.querySelector("button");
  const separator = RIGHT_TO_LEFT.test(text) ? "\u200e" : ""; // Or its lines would swap places.
  const lineEnd = button.getAttribute("aria-expanded") === "true" ? "↵\n" : `↵${separator}`;
  const visible = text.trim() ? text : text.replaceAll(" ", "␣").replaceAll("\t", "⇥");
  button.dir = directionOf(text);
  setText(button, visible.replaceAll("\r", "␍").replaceAll("\n", lineEnd));
}

// `make` turns each of `items` into a child. Nothing is touched while they stay the same.
function setChildren(target, items, make) {
  if (target.dataset.items === items.join()) return;
  target.dataset.items = items.join();
  target.replaceChildren(...items.map(make));
}

function drawRow(row, branch, longest) {
  const part = (selector) => row.tr.querySelector(selector);
  setChildren(part(".guides"), branch.guides, (kind) => element("i", kind));
  if (branch.more) {
    const noun = branch.more === 1 ? "branch" : "branches";
    return setText(part(".more"), `${count(branch.more)} more ${noun}`);
  }
  row.text = branch.text;
  drawText(row);
  const tags = [
    branch.replica && ["", `replica ${branch.replica.slice(0, 4)}`],
    branch.pinned && ["pinned", "pinned"],
    branch.in_use && ["in-use", "in use"],
  ].filter(Boolean);
  setChildren(part(".tags"), tags, ([kind, label]) => element("span", `tag ${kind}`, label));
  const depth = branch.guides.length;
  setText(part(".level"), depth >= DEEP ? `${depth}` : "");
  part(".level").title = `Level ${depth}`;
  setText(part(".tokens"), count(branch.tokens));
  setText(part(".size"), size(branch.bytes));
  setText(part(".hits"), count(branch.hits));
  part(".track i").style.marginLeft = percent(branch.start, longest);
  part(".track i").style.width = percent(branch.tokens, longest);
  row.tr.className = branch.hits ? "reused" : "";
}

const rowButtons = () => [...byId("tree").querySelectorAll("button")];

// Returns whether the tree changed.
function drawTree({ branches, most_branches: most }) {
  const text = JSON.stringify(branches);
  if (text === drawn || isPressed) return false; // A row must not move from under a click.
  drawn = text;
  arrange(branches, "");
  const wanted = [...flatten({ children: branches }, 0, [])];
  const keys = new Set(wanted.map(({ key }) => key));
  const [tree, focused] = [byId("tree"), document.activeElement];
  const upToFocus = rowButtons().slice(0, rowButtons().indexOf(focused) + 1);
  for (const [key, { tr }] of rows) {
    if (keys.has(key)) continue;
    tr.remove();
    rows.delete(key);
  }
  const longest = Math.max(...wanted.map(({ start, tokens }) => start + (tokens ?? 0)));
  let next = tree.firstElementChild;
  for (const branch of wanted) {
    if (!rows.has(branch.key)) rows.set(branch.key, newRow(branch));
    const row = rows.get(branch.key);
    if (row.tr === next) next = next.nextElementSibling;
    else tree.insertBefore(row.tr, next);
    drawRow(row, branch, longest);
  }
  if (upToFocus.length && document.activeElement !== focused) {
    const nearest = upToFocus.findLast((button) => button.isConnected) ?? rowButtons()[0];
    nearest?.focus({ preventScroll: true });
  }
  tree.style.setProperty("--depth", Math.max(1, ...wanted.map(({ guides }) => guides.length)));
  byId("empty").hidden = wanted.length > 0;
  byId("legend").hidden = wanted.length === 0;
  byId("cut").hidden = wanted.filter(({ more }) => !more).length < most;
  setText(byId("cut"), `Only the ${most} most used branches are shown.`);
  return true;
}

// The box

let pasted = ""; // As it was on the clipboard. The box itself turns every line end into LF.
const LINE_ENDS = /\r\n?|\n/g;
let latestQuestion = 0;
let answeredQuestion = 0;
let isAnswerStale = false;

function question(text) {
  if (byId("kind").value === "text") return { prompt: text };
  if (byId("kind").value === "user") return { messages: [{ role: "user", content: text }] };
  const parsed = JSON.parse(text);
  if (Array.isArray(parsed)) return { messages: parsed };
  return Object.fromEntries(PROMPT_FIELDS.map((name) => [name, parsed?.[name]])); // A whole request.
}

// The box's text with the chosen line ends. "As pasted" gives each the end of that pasted line.
function promptWith(lineEnds) {
  const ends = lineEnds === "as pasted" ? pasted.match(LINE_ENDS) : [];
  const otherwise = lineEnds === "CRLF" ? "\r\n" : "\n";
  return byId("prompt").value.replaceAll("\n", () => ends.shift() ?? otherwise);
}

async function findMatch() {
  const chosen = byId("line-ends").value;
  const otherEnds = chosen === "CRLF" ? "LF" : "CRLF";
  const [text, otherText] = [promptWith(chosen), promptWith(otherEnds)];
  const match = await ask("page/match", question(text));
  if (text === otherText || byId("kind").value === "json" || match.reason === "hit") return match;
  const other = await ask("page/match", question(otherText)).catch(() => match);
  const computed = ({ prompt_tokens: all, cached_tokens: cached }) => all - cached;
  if (other.cached_tokens <= match.cached_tokens || computed(other) >= computed(match)) return match;
  return { ...match, note: `With ${otherEnds} line ends, ${cachedShare(other)} would be.` };
}

const cachedShare = (match) => `${count(match.cached_tokens)} of ${count(match.prompt_tokens)}`;

function describe(match) {
  // An explanation's first line is what the verdict says, and a refusal is its last.
  const lines = match.message.split("\n");
  if (match.refused_for) return { verdict: "This prompt would be refused", message: lines.at(-1) };
  const stored = match.stored_tokens && `${count(match.stored_tokens)} of them are in ${tiers}.`;
  return {
    ...match,
    verdict: `${cachedShare(match)} tokens are cached`,
    note: [match.note, stored].filter(Boolean).join(" "),
    message: lines.slice(1).join("\n"),
  };
}

function describeFailure(error) {
  const { message, status, code } = error;
  if (status === 413 || code === "context_length_exceeded") {
    return { verdict: "This prompt would be refused", message };
  }
  if (status === 400 || error instanceof SyntaxError) {
    return { verdict: "This prompt cannot be read", message };
  }
  isAnswerStale = true;
  return { verdict: "The server does not answer", message: status ? message : "" };
}

function drawAnswer(answer) {
  byId("answer").hidden = !answer;
  if (!answer) return;
  setChildren(byId("verdict"), [answer.verdict, answer.reason].filter(Boolean), (text, index) =>
    index ? element("span", "tag", text) : `${text} `,
  );
  setText(byId("note"), answer.note ?? "");
  setText(byId("why"), answer.message);
  const split = byId("split");
  split.hidden = byId("key-to-split").hidden = !answer.reason;
  split.dir = directionOf(`${answer.cached_text}${answer.new_text}`);
  const changes = [
    setText(byId("cached-text"), answer.cached_text ?? ""),
    setText(byId("new-text"), answer.new_text ?? ""),
  ];
  if (changes.includes(true)) split.scrollTop = byId("new-text").offsetTop - split.clientHeight / 2;
}

async function explain() {
  const number = ++latestQuestion;
  isAnswerStale = false;
  const answer = byId("prompt").value && (await findMatch().then(describe, describeFailure));
  if (number !== latestQuestion) return;
  answeredQuestion = number;
  drawAnswer(answer);
}

// Following the server

function showStatus(text, isGone = false) {
  setText(byId("status"), text);
  byId("status").className = text === "live" ? "live" : "";
  byId("gone").hidden = !isGone;
}

async function refresh() {
  const key = apiKey;
  const state = await ask("page/state").catch((error) => error);
  if (key !== apiKey) return;
  if (state.status === 401) {
    const needsToken = state.code === "invalid_token";
    showStatus(needsToken ? "needs its token" : "needs a key");
    setText(byId("token-error"), needsToken ? state.message : "");
    document.querySelector("main").hidden = true;
    byId("sign-in").hidden = needsToken;
    byId("token-error").hidden = !needsToken;
    setText(byId("key-error"), apiKey !== token ? "The server does not know this key." : "");
  } else if (state instanceof Error) {
    showStatus("no answer from the server", true);
    setText(byId("key-error"), "");
    answeredQuestion = ++latestQuestion;
    drawAnswer(byId("prompt").value && describeFailure({}));
  } else {
    showStatus("live");
    byId("sign-in").hidden = byId("token-error").hidden = true;
    document.querySelector("main").hidden = false;
    drawFigures(state);
    // A tree that is cut may stay the same while the cache changes.
    if (drawTree(state) || !byId("cut").hidden) isAnswerStale = true;
    if (isAnswerStale && answeredQuestion === latestQuestion) explain();
  }
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MILLISECONDS);
  }
}

let typing;
byId("prompt").oninput = byId("kind").onchange = byId("line-ends").onchange = () => {
  clearTimeout(typing);
  typing = setTimeout(explain, TYPING_MILLISECONDS);
};
byId("prompt").onpaste = (event) => {
  const { selectionStart, selectionEnd, value } = event.target;
  if (selectionEnd - selectionStart < value.length && value.includes("\n")) return; // An edit.
  pasted = event.clipboardData.getData("text/plain");
  const kinds = new Set(pasted.match(LINE_ENDS));
  const isMixed = kinds.size > 1 || kinds.has("\r");
  byId("as-pasted").hidden = !isMixed;
  byId("line-ends").value = isMixed ? "as pasted" : kinds.has("\r\n") ? "CRLF" : "LF";
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  apiKey = byId("key").value.trim().replace(/[^ -~]/g, "?"); // A header cannot hold the rest.
  refresh();
};
byId("copy").hidden = !navigator.clipboard; // Browsers offer it on loopback and over TLS only.
byId("copy").onclick = () => {
  getSelection().selectAllChildren(byId("example"));
  navigator.clipboard.writeText(byId("example").textContent).catch(() => {}); // It is selected.
};
byId("tree").onpointerdown = (event) => {
  isPressed = event.button === 0;
};
for (const kind of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(kind, () => (isPressed = false));
}
byId("tree").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  rowButtons()[rowButtons().indexOf(event.target) + step]?.focus();
};
poll();
