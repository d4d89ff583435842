// The page: sends photos to the server's own routes, and shows the answers.

const LEVELS = ["make", "model", "year"];
const $ = (selector) => document.querySelector(selector);
const health = await (await fetch("health")).json();

/** Makes an element. Strings among the children become text, never markup. */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function percent(probability) {
  const whole = Math.round(100 * probability);
  return { 0: "<1%", 100: ">99%" }[whole] ?? `${whole}%`;
}

const note = (text) => element("p", "note", text);
const failure = (error) => element("p", "error", error.message);

async function post(route, ...files) {
  const body = new FormData();
  for (const file of files) body.append("file", file);
  const headers = health.token ? { Authorization: `Bearer ${$("#token input").value.trim()}` } : {};
  const response = await fetch(route, { method: "POST", headers, body }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.status === 401) throw new Error("Enter this server's token above, and try again.");
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw new Error(/^[a-z]/.test(error) ? `This file is ${error}.` : error);
}

const withDetection = (route) => ($("#whole input").checked ? `${route}?detect=false` : route);

/** Returns an image element, and the size in pixels that the server's boxes refer to. */
async function showable(file) {
  const load = async (blob) => {
    const image = Object.assign(new Image(), { src: URL.createObjectURL(blob), alt: file.name });
    await image.decode();
    return image;
  };
  // Only for JPEG do all browsers turn a photo upright as the server does.
  const image = file.type === "image/jpeg" && (await load(file).catch(() => null));
  if (image) return [image, [image.naturalWidth, image.naturalHeight]];
  const response = await post("preview", file);
  return [await load(await response.blob()), response.headers.get("Photo-Size").split(" ")];
}

// Naming cars.

const isUnknown = (car) => car.level === null;
const trustedLevels = (car) => LEVELS.slice(0, LEVELS.indexOf(car.level) + 1).filter((l) => car[l]);

function answerCells(key, answer, isGuess) {
  let text = answer.label ?? Number(answer.value.toPrecision(3));
  if (answer.range) text += ` (${answer.range.join("–")})`;
  const label = element("span", isGuess ? "guess" : "", isGuess ? `${text}?` : text);
  const cells = [element("span", "key", key.replaceAll("_", " ")), label];
  if (answer.probability == null) return cells;
  const bar = Object.assign(element("progress", ""), { value: answer.probability, ariaHidden: true });
  return [...cells, bar, element("span", "percent", percent(answer.probability))];
}

/** Shows whatever answers a car has. An unknown car gets no guessed name. */
function carCard(car, number) {
  const trusted = trustedLevels(car);
  const name = trusted.map((level) => car[level].label).join(" ");
  const title = name || (isUnknown(car) ? "Unknown car" : "Car");
  const answers = element("div", "answers");
  for (const [key, answer] of [...Object.entries(car), ...Object.entries(car.attributes ?? {})]) {
    const isAnswer = key !== "attributes" && (answer?.label ?? answer?.value) != null;
    const isGuess = LEVELS.includes(key) && !trusted.includes(key);
    if (isAnswer && !(isGuess && isUnknown(car))) answers.append(...answerCells(key, answer, isGuess));
  }
  const heading = element("h3", "", element("span", "number", number), title);
  return element("section", "car", heading, answers);
}

function carBox(car, number, [width, height]) {
  const box = element("div", isUnknown(car) ? "box unknown" : "box", element("span", "number", number));
  const [x1, y1, x2, y2] = car.box;
  box.style.left = `${(100 * x1) / width}%`;
  box.style.top = `${(100 * y1) / height}%`;
  box.style.width = `${(100 * (x2 - x1)) / width}%`;
  box.style.height = `${(100 * (y2 - y1)) / height}%`;
  return box;
}

async function nameCars(file, figure, cards) {
  const [image, size] = await showable(file);
  figure.append(image);
  const { cars } = await (await post(withDetection("predict"), file)).json();
  cards.replaceChildren(cars.length ? "" : note("No car was found."));
  cars.forEach((car, n) => {
    const [card, box] = [carCard(car, n + 1), carBox(car, n + 1, size)];
    card.onpointerenter = () => box.classList.add("lit");
    card.onpointerleave = () => box.classList.remove("lit");
    cards.append(card);
    figure.append(box);
  });
}

let earlierPhotos = Promise.resolve(); // One at a time, so that a big drop cannot fill the queue.

function addPhotos(files) {
  const articles = files.map((file) => {
    const [figure, cards] = [element("figure", ""), element("div", "", note("Looking…"))];
    earlierPhotos = earlierPhotos
      .then(() => nameCars(file, figure, cards))
      .catch((error) => cards.replaceChildren(failure(error)));
    return element("article", "", element("h2", "", file.name), figure, cards);
  });
  $("#results").prepend(...articles);
}

// Comparing two cars.

const slots = [...document.querySelectorAll(".pair .drop")];
const pair = [null, null];
let latestComparison = 0;

async function compare() {
  const comparison = ++latestComparison;
  if (!pair.every(Boolean)) return $("#verdict").replaceChildren();
  $("#verdict").replaceChildren(note("Comparing…"));
  const shown = await post(withDetection("verify"), ...pair)
    .then((response) => response.json())
    .then(({ same, probability }) => [
      element("h2", "", same ? "The same model" : "Different models"),
      note(`The probability that they are of one model is ${percent(probability)}.`),
    ])
    .catch((error) => [failure(error)]);
  if (comparison === latestComparison) $("#verdict").replaceChildren(...shown);
}

/** Fills the slots from `first` on, so that two photos can be dropped at once. */
function addToPair(files, first) {
  files.slice(0, 2).forEach(async (file, n) => {
    const slot = (first + n) % 2;
    pair[slot] = file;
    const shown = await showable(file).then(([image]) => image, failure);
    if (pair[slot] === file) slots[slot].firstElementChild.replaceWith(shown);
  });
  compare();
}

// Choosing, dropping and pasting.

function receive(fileList, target) {
  const files = [...fileList];
  if ($("#compare").hidden) return addPhotos(files);
  const slot = slots.findIndex((each) => each.contains(target));
  addToPair(files, slot >= 0 ? slot : Math.max(pair.indexOf(null), 0));
}

function highlight(target) {
  for (const zone of document.querySelectorAll(".drop")) {
    zone.classList.toggle("over", zone.contains(target));
  }
}

for (const input of document.querySelectorAll("input[type=file]")) {
  input.onchange = () => {
    receive(input.files, input);
    input.value = ""; // So that the same file can be chosen again.
  };
}
document.onpaste = (event) => receive(event.clipboardData.files, null);
document.ondragleave = () => highlight(null);
document.ondragover = (event) => {
  event.preventDefault();
  highlight(event.target);
};
document.ondrop = (event) => {
  event.preventDefault();
  highlight(null);
  receive(event.dataTransfer.files, event.target);
};
$("#settings").onchange = compare;

function showView() {
  const view = location.hash === "#compare" ? "compare" : "name";
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}`;
}

window.onhashchange = showView;
showView();
$("#token").hidden = !health.token;
$("#whole").hidden = !health.detect;
if (!health.verify) {
  $(".pair").replaceWith(note("Comparing takes a trained model with a verifier: carjax serve --run RUN."));
}
