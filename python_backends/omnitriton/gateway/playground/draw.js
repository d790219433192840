// Pictures and videos.

import { $, blocks, call, guarded, make } from "./page.js";

const progress = $("#draw progress");

async function picture(form) {
  form.set("stream", true);
  for await (const event of blocks(await (form.has("image") ? call("images/edits", form) : call("images/generations", Object.fromEntries(form))))) {
    if (event.b64_json) return make("img", { src: `data:image/png;base64,${event.b64_json}`, alt: form.get("prompt") });
    progress.value = Number(event.comment.split(" ").at(-1));
  }
}

async function video(form) {
  if (form.has("image")) form.set("input_reference", form.get("image"));
  form.delete("image");
  let job = await (await call("videos", form)).json();
  while (job.status !== "completed") {
    if (job.error) throw new Error(job.error.message);
    progress.value = job.progress / 100;
    await new Promise((resolve) => setTimeout(resolve, 500));
    job = await (await call(`videos/${job.id}`)).json();
  }
  const src = URL.createObjectURL(await (await call(`videos/${job.id}/content`)).blob());
  return make("video", { src, controls: true, autoplay: true, loop: true });
}

$("#draw").onsubmit = guarded(async ({ target, submitter }) => {
  const [form, start] = [new FormData(target), performance.now()];
  if (!form.get("image").size) form.delete("image");
  Object.assign(progress, { value: 0, hidden: false });
  submitter.disabled = true;
  try {
    $("#canvas").replaceChildren(await (target.dataset.makes === "video" ? video : picture)(form));
    $("#drawn").textContent = ((performance.now() - start) / 1000).toFixed(1);
  } finally {
    progress.hidden = true;
    submitter.disabled = false;
  }
});
