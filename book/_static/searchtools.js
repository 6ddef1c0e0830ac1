// This takes the place of Sphinx's file of the same name, which finds whole pages, and only those
// that have every word. It ranks the sections that book/_tools/site/search.py lists, with MiniSearch 7.2.
(() => {
  if (window.Search) return; // The search page loads this file twice.
  window.Search = { setIndex() {} }; // Every page also loads Sphinx's own index, which calls this.

  const MAX_RESULTS = 10;
  const SNIPPET_LENGTH = 220;
  const BOOST = { symptom: 5, title: 2, chapter: 1, code: 0.5 };
  const FILLERS = "can do does how i my so too very what when why you your".split(" ");
  // What people type, and what the book calls it.
  const SYNONYMS = {
    faster: "fast", speedup: "fast", slower: "slow", slowdown: "slow", utilization: "utilisation",
    fp16: "float16", bf16: "bfloat16", fp32: "float32", sync: "synchronize", increasing: "grows",
  };
  const folder = new URL(".", document.currentScript.src);

  const load = (name) =>
    new Promise((onload, onerror) => {
      const script = Object.assign(document.createElement("script"), { onload, onerror });
      script.src = new URL(name, folder);
      document.head.append(script);
    });

  // A name such as pin_memory counts as a word, and so does each of its parts.
  const tokenize = (text) =>
    text
      .replace(/speed[- ]up/gi, "speedup")
      .split(/[^\p{L}\p{N}_]+/u)
      .flatMap((word) => (word.includes("_") ? [word, ...word.split("_")] : word));

  function processTerm(word) {
    const lower = word.toLowerCase();
    if (!lower || stopwords.includes(lower) || FILLERS.includes(lower)) return null;
    return new Stemmer().stemWord(Object.hasOwn(SYNONYMS, lower) ? SYNONYMS[lower] : lower);
  }

  function element(tag, ...children) {
    const made = document.createElement(tag);
    made.append(...children);
    return made;
  }

  // The sentence or the table's row that has the most of the words, with those marked.
  function snippet(entry, terms) {
    const count = (text) => new Set(tokenize(text).map(processTerm).filter((t) => terms.includes(t))).size;
    const blocks = entry.symptom ? [entry.symptom] : entry.blocks.flatMap((block) => block.split(/(?<=[.?]) (?=[A-Z])/));
    const best = blocks.reduce((a, b) => (count(b) > count(a) ? b : a), blocks[0] ?? "");
    const short = best.length > SNIPPET_LENGTH ? best.slice(0, SNIPPET_LENGTH).replace(/\s\S*$/, " …") : best;
    const pieces = short.split(/([\p{L}\p{N}]+)/u);
    const marked = (piece) => (terms.includes(processTerm(piece)) ? element("b", piece) : piece);
    return element("p", ...pieces.map(marked));
  }

  function show(index, query, place) {
    const found = new Map(); // A section may match through its symptoms and through its text.
    for (const hit of index.search(query)) {
      const entry = searchEntries[hit.id];
      if (!found.has(entry.url)) found.set(entry.url, { entry, terms: hit.terms });
    }
    const items = [...found.values()].slice(0, MAX_RESULTS).map(({ entry, terms }) => {
      const link = Object.assign(element("a", entry.title), { href: entry.url });
      const where = entry.chapter === entry.title ? "" : element("small", ` in ${entry.chapter}`);
      return element("li", link, where, snippet(entry, terms));
    });
    const symptoms = Object.assign(element("a", "start from your symptom"), { href: "book/symptoms.html" });
    const nothing = element("p", "No section has those words. Try others, or ", symptoms, ".");
    if (items.length) place.replaceChildren(element("ol", ...items));
    else place.replaceChildren(query.trim() ? nothing : "");
  }

  addEventListener("DOMContentLoaded", async () => {
    const place = document.querySelector(".bd-search-container #search-results");
    if (!place) return;
    const field = document.querySelector(".bd-search-container input[name=q]");
    field.value = new URLSearchParams(location.search).get("q") ?? "";
    await Promise.all([load("minisearch/minisearch.js"), load("search-entries.js")]);
    const index = new MiniSearch({
      fields: ["symptom", "title", "chapter", "blocks", "code"],
      tokenize,
      processTerm,
      searchOptions: { boost: BOOST, prefix: (term) => term.length > 4, fuzzy: (term) => (term.length > 6 ? 1 : 0) },
    });
    index.addAll(searchEntries.map((entry, id) => ({ ...entry, id })));
    field.addEventListener("input", () => show(index, field.value, place));
    show(index, field.value, place);
  });
})();
