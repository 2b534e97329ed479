// Draws each widget from the data inside it, and again when the theme changes.

for (const host of document.querySelectorAll("[data-widget]")) {
  widgets[host.dataset.widget](host, JSON.parse(host.firstElementChild.textContent));
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => (palette.clear(), charts.forEach((canvas) => canvas.redraw()));
document.getElementById("theme").onclick = () => {
  const settings = document.documentElement.dataset;
  settings.theme = (settings.theme ? settings.theme === "dark" : prefersDark.matches) ? "light" : "dark";
  prefersDark.onchange();
};

// In a notebook the page is in a frame, which takes its height from it.
if (window.frameElement) {
  new ResizeObserver(() => (frameElement.style.height = document.body.scrollHeight + "px")).observe(document.body);
}
