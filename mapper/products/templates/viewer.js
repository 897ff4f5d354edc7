const frame = document.getElementById("frame");
const sheet = document.getElementById("sheet");
const choice = document.getElementById("choice");
const [west, north, pixel, width, height] = JSON.parse(frame.dataset.place);
// Screen pixels for each of the image, and where its corner is in the frame.
let scale, left, top_;
const pointers = new Map();
const fitted = () => 0.96 * Math.min(frame.clientWidth / width, frame.clientHeight / height);

function draw() {
  sheet.style.transform = `translate(${left}px, ${top_}px) scale(${scale})`;
  const longest = (120 / scale) * pixel;
  const power = 10 ** Math.floor(Math.log10(longest));
  const metres = power * [5, 2, 1].find((step) => step * power <= longest);
  const bar = document.getElementById("bar");
  bar.style.width = `${(metres / pixel) * scale}px`;
  bar.textContent = metres < 1000 ? `${metres} m` : `${metres / 1000} km`;
}

function fit() {
  scale = fitted();
  [left, top_] = [(frame.clientWidth - width * scale) / 2, (frame.clientHeight - height * scale) / 2];
  draw();
}

function zoom(factor, x = frame.clientWidth / 2, y = frame.clientHeight / 2) {
  const wanted = Math.min(Math.max(scale * factor, fitted() / 2), Math.max(64, 8 * fitted()));
  [left, top_, scale] = [x - ((x - left) * wanted) / scale, y - ((y - top_) * wanted) / scale, wanted];
  draw();
}

function pan(east, south) {
  [left, top_] = [left + east, top_ + south];
  draw();
}

function inFrame(event) {
  const box = frame.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

// The images hold no numbers, so a value is read back from its colour.
const probe = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
function describe(x, y) {
  const [column, row] = [(x - left) / scale, (y - top_) / scale];
  const image = sheet.children[choice.selectedIndex];
  probe.clearRect(0, 0, 1, 1);
  probe.drawImage(image, Math.floor(column), Math.floor(row), 1, 1, 0, 0, 1, 1);
  const colour = probe.getImageData(0, 0, 1, 1).data;
  let text = `${Math.round(west + column * pixel)} E, ${Math.round(north - row * pixel)} N`;
  if (colour[3] && image.dataset.palette) {
    const misses = JSON.parse(image.dataset.palette).map((own) => Math.hypot(...own.map((c, i) => c - colour[i])));
    const share = misses.indexOf(Math.min(...misses)) / (misses.length - 1);
    const [low, high] = JSON.parse(image.dataset.range);
    const word = share === 1 ? "at least" : share === 0 && low < 0 ? "at most" : "about";
    text += `: ${word} ${Number((low + share * (high - low)).toPrecision(3))} ${image.dataset.units}`;
  }
  document.getElementById("where").textContent = text;
}

function show() {
  for (const group of [sheet, document.getElementById("legends")]) {
    [...group.children].forEach((child, i) => (child.hidden = i !== choice.selectedIndex));
  }
}

frame.addEventListener("pointerdown", (event) => {
  frame.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, inFrame(event));
});
for (const name of ["pointerup", "pointercancel"]) {
  frame.addEventListener(name, (event) => pointers.delete(event.pointerId));
}
frame.addEventListener("pointermove", (event) => {
  const [now, before] = [inFrame(event), pointers.get(event.pointerId)];
  if (before) {
    const other = [...pointers.values()].find((place) => place !== before);
    const apart = (place) => Math.hypot(place[0] - other[0], place[1] - other[1]) || 1;
    if (other) zoom(apart(now) / apart(before), ...other);
    else pan(now[0] - before[0], now[1] - before[1]);
    pointers.set(event.pointerId, now);
  }
  describe(...now);
});
frame.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoom(event.deltaY < 0 ? 1.25 : 0.8, ...inFrame(event));
});
frame.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: [40, 0], ArrowRight: [-40, 0], ArrowUp: [0, 40], ArrowDown: [0, -40] }[event.key];
  if (step) {
    event.preventDefault();
    pan(...step);
  }
});
document.getElementById("in").addEventListener("click", () => zoom(2));
document.getElementById("out").addEventListener("click", () => zoom(0.5));
document.getElementById("fit").addEventListener("click", fit);
choice.addEventListener("change", show);
addEventListener("resize", fit);
show();
fit();
