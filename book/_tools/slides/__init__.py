"""A deck for each chapter, made from its notebook and shown with reveal.js 5.2.1."""
