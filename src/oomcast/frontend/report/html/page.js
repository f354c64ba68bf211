// Hovering over a chart, or the arrow keys, shows the nearest point's tip.
for (const figure of document.querySelectorAll("figure")) {
  const svg = figure.querySelector("svg");
  const cursor = svg.querySelector(".cursor");
  const box = figure.querySelector(".tip");
  const tips = [...figure.querySelector("template").content.children];
  const failure = Number(svg.querySelector("circle.failure")?.getAttribute("cx"));
  const width = svg.viewBox.baseVal.width;
  let current = null;

  const nearest = (x) =>
    tips.reduce((a, b) => (Math.abs(b.dataset.x - x) < Math.abs(a.dataset.x - x) ? b : a), tips[0]);

  const show = (tip) => {
    current = tip;
    box.hidden = !tip;
    cursor.classList.toggle("shown", Boolean(tip));
    if (!tip) return;
    const { x, y } = tip.dataset;
    box.textContent = tip.textContent;
    box.style.left = `${(100 * x) / width}%`;
    box.classList.toggle("flipped", x > width / 2);
    cursor.setAttribute("cx", x);
    cursor.setAttribute("cy", y);
  };

  svg.addEventListener("pointermove", (event) => {
    const bounds = svg.getBoundingClientRect();
    const x = ((event.clientX - bounds.left) * width) / bounds.width;
    show(nearest(Math.abs(x - failure) < 8 ? failure : x)); // the failing step is easy to hit
  });
  svg.addEventListener("keydown", (event) => {
    if (event.key === "ArrowRight") show(current?.nextElementSibling ?? current);
    if (event.key === "ArrowLeft") show(current?.previousElementSibling ?? current);
  });
  svg.addEventListener("focus", () => show(current ?? nearest(failure || 0)));
  for (const name of ["pointerleave", "blur"]) svg.addEventListener(name, () => show(null));
}
