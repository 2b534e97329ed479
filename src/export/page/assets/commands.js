// Commands, to read and to copy.

/**
 * A page that can answer a command sets `open`, and each command then has a button for that.
 * @type {{ open?: (line: string) => void }}
 */
const commands = {};

/**
 * @param {() => string} text
 * @param {HTMLElement} [shown] Selected instead, where the browser keeps the page from the clipboard.
 */
function copyButton(text, title = "Copy", shown = undefined) {
  const copy = button(title, async () => {
    try {
      await navigator.clipboard.writeText(text());
      copy.textContent = "Copied";
    } catch {
      if (shown) getSelection()?.selectAllChildren(shown);
      copy.textContent = shown ? "Press Ctrl+C" : "Copy the address";
    }
    setTimeout(() => copy.replaceChildren(title), 2000);
  });
  copy.ariaLive = "polite";
  return copy;
}

/**
 * A line breaks only before a flag, so that each stays with its value.
 * @param {string} line
 */
function commandBox(line, canOpen = /^dryfit (run|serving) /.test(line)) {
  const pieces = line.split(/( )(?=--)/).map((piece) => (piece === " " ? piece : make("span", {}, piece)));
  const code = make("code", {}, ...(line.includes("\n") ? [line] : pieces));
  const { open } = commands;
  const buttons = [
    ...(open && canOpen ? [button("Use this", () => open(line))] : []),
    copyButton(() => line, "Copy", code),
  ];
  return make("div", { className: "command-box" }, code, make("div", { className: "buttons" }, ...buttons));
}
