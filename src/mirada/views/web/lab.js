// The lab: a panel of inputs beside the views. It asks the server only for what the open tab shows.

const SLIDERS = {
  temperature: [0, 2, 0.05], top_k: [0, 100, 1], top_p: [0.05, 1, 0.01], repetition_penalty: [1, 2, 0.05],
  no_repeat_ngram_size: [0, 6, 1], num_beams: [2, 8, 1], max_new_tokens: [1, 100, 1], seed: [0, 99, 1],
};
const PART_OF = { attention: "trace", layers: "trace", decoding: "decoding", tokens: "tokens", positions: "model", diagram: "model" };
const TYPING_PAUSE = 300; // milliseconds
const LARGEST_PICTURE = 12e6; // bytes

const inputs = {
  model: DATA.lab.model, text: null, target: "", picture: null, layers: "", off: [], tokenizers: DATA.lab.tokenizers.join("\n"),
  options: { temperature: 0.8, top_k: 40, top_p: 0.9, repetition_penalty: 1, no_repeat_ngram_size: 0, num_beams: 3, max_new_tokens: 24, seed: 0 },
};
const side = el("aside");
const activity = el("p.activity", { role: "status" });
const answered = {}; // part -> {question, error}
let facts = null; // of the loaded model
let [busy, timer, otherModel] = [false, 0, false];

const listed = (text) => text.split(/[\n,]/).map((each) => each.trim()).filter(Boolean);
const currentText = () => inputs.text ?? (facts?.example ? t(`example.${facts.example}`).replace("<mask>", facts.mask) : "");
const modelIsReady = () => facts !== null;

function question(part) {
  const { model, target, picture, off, options } = inputs;
  const text = currentText();
  return JSON.stringify({
    model: () => ({ model }),
    trace: () => ({ model, text, target, picture, off, layers: inputs.layers }),
    decoding: () => ({ model, text, options }),
    tokens: () => ({ text, tokenizers: [model, ...listed(inputs.tokenizers)] }),
  }[part]());
}

const openPart = () => (modelIsReady() ? PART_OF[VIEWS[state.tab].section] : "model");
const lacksPicture = () => openPart() === "trace" && facts.pictures && !inputs.picture;

// One request at a time. When it returns, whatever has changed meanwhile is asked for next.
// Each carries the query of the page's own address, which holds the token.
async function follow() {
  const part = openPart();
  const asked = question(part);
  if (busy || answered[part]?.question === asked || lacksPicture()) return;
  setBusy(true, part);
  const model = inputs.model;
  const answer = await fetch(`api/${part}${location.search}`, { method: "POST", headers: { "Content-Type": "application/json" }, body: asked })
    .then((response) => response.json(), () => ({ error: t("lab.unreachable") }))
    .catch(() => ({ error: t("lab.failed") }));
  setBusy(false);
  if (model === inputs.model) {
    answered[part] = { question: asked, error: answer.error };
    Object.assign(app.sections, answer.sections);
    if (answer.facts) [facts, app.title] = [answer.facts, answer.facts.name];
    if (answer.facts?.pictures) state.tab = "picture";
    if (part === "model") renderAll();
    else render();
  }
  follow();
}

function setBusy(now, part) {
  busy = now;
  stage.setAttribute("aria-busy", now);
  activity.textContent = now ? t(part === "model" ? "lab.loading" : "lab.working") : "";
}

function change(changes, pause = 0) {
  Object.assign(inputs, changes);
  clearTimeout(timer);
  timer = setTimeout(follow, pause);
}

function chooseModel(model) {
  for (const key of ["kind", "layer", "head", "query", "key", "column", "depth", "table", "dimension", "dimensions", "position"]) delete state[key];
  for (const part of Object.keys(answered)) delete answered[part];
  [facts, app.sections, app.title] = [null, {}, ""];
  change({ model, off: [], layers: "", target: "" });
  renderAll();
}

function switchHeads(off) {
  change({ off });
  panel();
}

const field = (label, control, hint) => el("label.field", el("span", label), control, hint && el("small", hint));

function textArea(key, rows, value, placeholder) {
  return el("textarea", { "data-key": key, rows, value, placeholder, spellcheck: false, oninput: (event) => change({ [key]: event.target.value }, TYPING_PAUSE) });
}

// Names are sent when they are complete, since half of one would start a download.
function nameField(key, value, done) {
  const names = key === "tokenizers";
  return el(names ? "textarea" : "input", { "data-key": key, value, rows: 3, spellcheck: false, onchange: (event) => done(event.target.value.trim()) });
}

function slider(name) {
  const [min, max, step] = SLIDERS[name];
  const shown = el("output");
  const show = () => (shown.value = number(inputs.options[name], step < 1 ? 2 : 0));
  const control = el("input", { type: "range", min, max, step, value: inputs.options[name], "data-key": name, oninput() {
    change({ options: { ...inputs.options, [name]: control.valueAsNumber } });
    show();
    if (VIEWS[state.tab].section !== "decoding") update({ tab: name === "num_beams" ? "beams" : "candidates" });
  } });
  show();
  return el("label.slider", { title: name }, el("span", t(`option.${name}`)), shown, control);
}

function readPicture({ target: { files: [file] } }) {
  if (!file) return;
  if (file.size > LARGEST_PICTURE) {
    activity.textContent = t("lab.tooLarge", { n: LARGEST_PICTURE / 1e6 });
    return;
  }
  const reader = new FileReader();
  reader.onload = () => change({ picture: reader.result.split(",")[1] });
  reader.readAsDataURL(file);
}

const pictureInput = el("input", { type: "file", accept: "image/*", "data-key": "file", onchange: readPicture });

function panel() {
  const models = [...new Set([...DATA.lab.models, inputs.model])];
  const ready = modelIsReady();
  rebuild(side, () => [
    picker("model", t("lab.model"), [...models.map((name) => [name, name]), [null, t("lab.other")]], otherModel ? null : inputs.model, { choose(name) {
      otherModel = name === null;
      if (otherModel) panel();
      else chooseModel(name);
    } }),
    otherModel && field(t("lab.name"), nameField("name", "", (name) => { if (name) { otherModel = false; setTimeout(chooseModel, 0, name); } })),
    ready && (facts.pictures ? field(t("tab.picture"), pictureInput) : field(t("lab.text"), textArea("text", 4, currentText()))),
    ready && facts.has_source && field(t("lab.target"), textArea("target", 2, inputs.target, t("lab.target.hint"))),
    activity,
    ready && inputs.off.length > 0 && el("div.field", el("span", t("lab.off")), controls(inputs.off.map((entry, i) =>
      button(`off-${i}`, `${entry[0] === "self" ? "" : `${t(`kind.${entry[0]}`)} `}${entry[1]}.${entry[2]} ×`,
        () => switchHeads(inputs.off.filter((each) => each !== entry)), { title: t("lab.on") }))), el("small", t("lab.off.hint"))),
    ready && facts.generates && el("fieldset", el("legend", t("lab.decoding")), Object.keys(SLIDERS).map(slider)),
    ready && field(t("lab.layers"), nameField("layers", inputs.layers, (layers) => change({ layers })), t("lab.layers.hint")),
    ready && !facts.pictures && field(t("lab.tokenizers"), nameField("tokenizers", inputs.tokenizers, (tokenizers) => change({ tokenizers })), t("lab.tokenizers.hint")),
  ]);
}

app.tabs = () => {
  if (!modelIsReady()) return [];
  const changes = inputs.off.length ? ["layers"] : [];
  return ORDER.filter((name) => [...facts.tabs, ...changes].includes(name));
};
app.lab = {
  panel,
  follow,
  placeholder() {
    const part = openPart();
    if (lacksPicture()) return note(t("lab.needsPicture"));
    if (answered[part]?.error && answered[part].question === question(part)) {
      return [el("p.error", { role: "alert" }, answered[part].error), button("retry", t("lab.retry"), () => {
        answered[part].question = null;
        follow();
      })];
    }
    const shown = modelIsReady() && app.sections[VIEWS[state.tab].section];
    return shown ? null : note(t(part === "model" ? "lab.loading" : "lab.working"));
  },
  headSwitch({ maps, layer, head }) {
    const entry = [maps.kind, layer.number, head];
    const others = inputs.off.filter((each) => String(each) !== String(entry));
    return head !== MEAN && toggle("off", t("lab.switchOff"), others.length < inputs.off.length, (off) => {
      switchHeads(off ? [...others, entry] : others);
      render();
    });
  },
};
start(side);
