// Prompts are other people's text: they reach the page through textContent, never as markup.

const POLL_MILLISECONDS = 1000;
const TYPING_MILLISECONDS = 200;

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");

let apiKey = ""; // Kept in memory only.
let drawn = "";
let latestQuestion = 0;
const opened = new Set();

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function ask(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: apiKey ? { Authorization: `Bearer ${apiKey}` } : {},
  });
  const answer = await response.json();
  if (!response.ok) throw new Refused(response.status, answer.error.message);
  return answer;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = bytes ? Math.min(Math.floor(Math.log10(bytes) / 3), units.length - 1) : 0;
  const value = bytes / 1000 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${units[power]}`;
}

const percent = (part, whole) => `${whole ? (100 * part) / whole : 0}%`;

function drawFigures(state) {
  const { prompt_tokens: asked, cached_tokens: cached } = state;
  byId("model").textContent = state.model;
  byId("reused").textContent = asked ? `${Math.floor((100 * cached) / asked)}%` : "–";
  byId("reused-note").textContent = `${count(cached)} of ${count(asked)}`;
  byId("reused-bar").style.width = percent(cached, asked);
  byId("memory").textContent = size(state.memory_used);
  byId("memory-note").textContent = `of ${size(state.memory_limit)}`;
  byId("memory-bar").style.width = percent(state.memory_used, state.memory_limit);
  byId("queued").textContent = count(state.queued);
  byId("queued-note").textContent = state.queued === 1 ? "sequence" : "sequences";
  for (const option of byId("kind").options) {
    option.disabled = option.value !== "text" && !state.has_chat_template;
  }
}

// Yields the tree's rows from top to bottom. `guides` names the line to draw at each depth.
function* rowsOf(branches, omitted, start, lines) {
  const siblings = omitted ? [...branches, { more: omitted }] : branches;
  for (const [index, branch] of siblings.entries()) {
    const isLast = index === siblings.length - 1;
    const isRoot = start === 0;
    yield { branch, start, guides: isRoot ? [] : [...lines, isLast ? "last" : "fork"] };
    if (branch.more) continue;
    const below = isRoot ? [] : [...lines, isLast ? "blank" : "line"];
    yield* rowsOf(branch.children, branch.omitted, start + branch.tokens, below);
  }
}

function drawRow({ branch, start, guides }, longest) {
  const lead = element("div", "lead", ...guides.slice(-12).map((kind) => element("i", kind)));
  if (branch.more) {
    lead.append(element("span", "more", `${count(branch.more)} more branches`));
    return element("tr", "", Object.assign(element("td", "", lead), { colSpan: 5 }));
  }
  const key = `${start} ${branch.text.slice(0, 80)}`;
  const isOpen = opened.has(key);
  const text = element("button", "text", branch.text.replaceAll("\n", isOpen ? "↵\n" : "↵"));
  text.setAttribute("aria-expanded", isOpen);
  text.onclick = () => {
    if (!opened.delete(key)) opened.add(key);
    const redrawn = drawRow({ branch, start, guides }, longest);
    row.replaceWith(redrawn);
    redrawn.querySelector("button").focus();
  };
  lead.append(text);
  if (branch.pinned) lead.append(element("span", "tag pinned", "pinned"));
  if (branch.in_use) lead.append(element("span", "tag in-use", "in use"));
  const bar = element("i", "");
  bar.style.marginLeft = percent(start, longest);
  bar.style.width = percent(branch.tokens, longest);
  const row = element(
    "tr",
    branch.hits ? "reused" : "",
    element("td", "", lead),
    element("td", "span", element("div", "track", bar)),
    element("td", "number tokens", count(branch.tokens)),
    element("td", "number size", size(branch.bytes)),
    element("td", "number hits", count(branch.hits)),
  );
  return row;
}

// Returns whether the tree changed. An unchanged one is left alone, with its selection and focus.
function drawTree({ branches, most_branches: most }) {
  const text = JSON.stringify(branches);
  if (text === drawn) return false;
  drawn = text;
  const rows = [...rowsOf(branches, 0, 0, [])];
  const longest = Math.max(...rows.map(({ branch, start }) => start + (branch.tokens ?? 0)));
  byId("tree").replaceChildren(...rows.map((row) => drawRow(row, longest)));
  byId("empty").hidden = rows.length > 0;
  byId("cut").hidden = rows.filter(({ branch }) => !branch.more).length < most;
  byId("cut").textContent = `Only the ${most} most used branches are shown.`;
  return true;
}

function question() {
  const text = byId("prompt").value;
  if (byId("kind").value === "text") return { prompt: text };
  if (byId("kind").value === "user") return { messages: [{ role: "user", content: text }] };
  const parsed = JSON.parse(text);
  return { messages: parsed?.messages ?? parsed }; // A whole request may be pasted too.
}

async function explain() {
  const number = ++latestQuestion;
  if (!byId("prompt").value) {
    byId("answer").hidden = true;
    return;
  }
  let match;
  try {
    match = await ask("page/match", question());
    const [cached, all] = [count(match.cached_tokens), count(match.prompt_tokens)];
    match.verdict = `${cached} of ${all} tokens are cached`;
  } catch (error) {
    match = { verdict: "This prompt cannot be read", message: error.message };
  }
  if (number !== latestQuestion) return;
  byId("answer").hidden = false;
  byId("verdict").textContent = match.verdict;
  if (match.reason) byId("verdict").append(" ", element("span", "tag", match.reason));
  // An explanation's first line is what the verdict has just said.
  byId("why").textContent = match.reason ? match.message.replace(/.*\n?/, "") : match.message;
  byId("cached-text").textContent = match.cached_text ?? "";
  byId("new-text").textContent = match.new_text ?? "";
  const split = byId("split");
  split.hidden = !match.reason;
  split.scrollTop = byId("new-text").offsetTop - split.clientHeight / 2; // Where the match ends.
}

function showStatus(text, isLive) {
  byId("status").textContent = text;
  byId("status").className = isLive ? "live" : "";
}

async function refresh() {
  try {
    const state = await ask("page/state");
    byId("sign-in").hidden = true;
    document.querySelector("main").hidden = false;
    showStatus("live", true);
    drawFigures(state);
    if (drawTree(state)) explain();
  } catch (error) {
    if (error.status !== 401) return showStatus("no answer from the server", false);
    showStatus("needs a key", false);
    document.querySelector("main").hidden = true;
    byId("sign-in").hidden = false;
    byId("key-error").textContent = apiKey ? "The server does not know this key." : "";
  }
}

async function poll() {
  const waitsForKey = !byId("sign-in").hidden;
  if (!document.hidden && !waitsForKey) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

let typing;
byId("prompt").oninput = byId("kind").onchange = () => {
  clearTimeout(typing);
  typing = setTimeout(explain, TYPING_MILLISECONDS);
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  apiKey = byId("key").value.trim().replace(/[^ -~]/g, "?"); // A header cannot hold the rest.
  refresh();
};
poll();
