// Making and finding elements. Nothing here, or anywhere on the page, parses a string as HTML.

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function bar(level) {
  const element = make("i");
  element.style.setProperty("--level", level);
  return element;
}

/** Shows or hides a button of a form, without losing the keyboard's place. */
export function offer(button, offered) {
  if (!offered && button === document.activeElement) $(".primary", button.form).focus();
  button.hidden = !offered;
}

/** A link that saves `blob`, in a file named after the first words of `title`. */
export function saveLink(blob, title, extension, label = "Save") {
  const words = title.toLowerCase().match(/[\p{L}\p{N}][\p{L}\p{M}\p{N}]*/gu) ?? ["untitled"];
  const download = `${[...words.slice(0, 8).join("-")].slice(0, 60).join("")}.${extension}`;
  return make("a", { className: "small button", href: URL.createObjectURL(blob), download, ariaLabel: `${label} ${download}` }, label);
}

/** Keeps a scrolling box at the end of its growing content, until the reader scrolls up. Gives the function that goes back. */
export function follow(box, content) {
  let following = true;
  let top = 0;
  const catchUp = () => {
    if (following) box.scrollTop = box.scrollHeight;
    top = box.scrollTop;
  };
  box.addEventListener("scroll", () => {
    const atEnd = box.scrollHeight - box.clientHeight - box.scrollTop < 2;
    following = atEnd || (following && box.scrollTop >= top);
    top = box.scrollTop;
  });
  const observer = new ResizeObserver(catchUp);
  observer.observe(box);
  observer.observe(content);
  return () => {
    following = true;
    catchUp();
  };
}

/** Asks before something is lost. */
export function confirmed(question, verb) {
  const dialog = $("#question");
  $("p", dialog).textContent = question;
  $("[value=yes]", dialog).textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
