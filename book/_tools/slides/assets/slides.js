// Fit each slide to its frame once the formulas have their size, and then start the show.
const SMALLEST = 24; // pixels, on a slide that is 1,280 wide: 80 columns of code

function fit(main) {
  const spills = (box) =>
    box.scrollHeight > box.clientHeight + 1 || box.scrollWidth > box.clientWidth + 1;
  const largest = parseFloat(getComputedStyle(main).fontSize);
  const shrink = (smallest) => {
    for (let size = largest; size >= smallest; size--) {
      main.style.fontSize = `${size}px`;
      if (!spills(main)) return;
    }
  };
  // A table's cells wrap only if that saves it from small type.
  shrink(SMALLEST + 4);
  if (spills(main)) {
    main.classList.add("wrapping");
    shrink(SMALLEST);
  }
  main.dataset.fits = !spills(main);
}

window.MathJax = { options: { enableMenu: false } };

addEventListener("load", async () => {
  await MathJax.startup.promise;
  document.querySelectorAll("main").forEach(fit);
  document.body.classList.remove("fitting");
  Reveal.initialize({
    width: 1280,
    height: 720,
    margin: 0.02,
    center: false,
    controls: false,
    hash: true,
    slideNumber: "c/t",
    transition: "none",
    plugins: [RevealNotes],
  });
});
