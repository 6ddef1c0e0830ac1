// The switch between machines on a chapter's page. Without this, the page shows its opening run.
addEventListener("DOMContentLoaded", () => {
  const control = document.getElementById("sw-machine");
  if (!control) return;

  function show() {
    for (const part of document.querySelectorAll("[data-machines]")) {
      part.hidden = !part.dataset.machines.split(" ").includes(control.value);
    }
  }

  // Outputs differ in height, so whatever the reader is looking at is held in place.
  let held = null;
  control.addEventListener("change", () => {
    // Scrolling moves by whole pixels. Measuring afresh at each change would let the errors add up.
    if (!held || Math.abs(held.block.getBoundingClientRect().top - held.top) > 2) {
      const edge = control.parentElement.getBoundingClientRect().bottom;
      const blocks = document.querySelectorAll(".bd-article section > :not(section, .sw-switch)");
      const block = [...blocks].find((each) => each.getBoundingClientRect().bottom > edge);
      held = { block, top: block.getBoundingClientRect().top };
    }
    show();
    scrollBy({ top: held.block.getBoundingClientRect().top - held.top, behavior: "instant" });

    const url = new URL(location);
    url.searchParams.set("machine", control.value);
    history.replaceState(null, "", url);
  });

  const asked = new URLSearchParams(location.search).get("machine");
  if ([...control.options].some((option) => option.value === asked)) {
    control.value = asked;
    show();
  }

  // A link to a claim that stands in a fold opens the fold.
  const target = document.getElementById(location.hash.slice(1))?.closest(".sw-outputs");
  for (const fold of target?.querySelectorAll(".sw-more") ?? []) fold.open = true;
});
