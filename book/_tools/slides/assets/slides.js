// Fit each slide to its frame once the formulas have their size, and then start the show.
const SMALLEST = 15; // pixels, on a slide that is 1,280 wide

function fit(main) {
  const spills = (box) =>
    box.scrollHeight > box.clientHeight + 1 || box.scrollWidth > box.clientWidth + 1;
  let size = parseFloat(getComputedStyle(main).fontSize);
  while (size > SMALLEST && spills(main)) main.style.fontSize = `${--size}px`;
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
    pdfSeparateFragments: false,
    plugins: [RevealNotes],
  });
});
