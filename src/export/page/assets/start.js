// The start of a report's page.

followTheme(document.getElementById("theme"));
bringToLife(document);

// In a notebook the page is in a frame, which takes its height from it.
const frame = /** @type {HTMLElement | null} */ (window.frameElement);
if (frame) {
  new ResizeObserver(() => frame.style.setProperty("height", `${document.body.scrollHeight}px`)).observe(document.body);
}
