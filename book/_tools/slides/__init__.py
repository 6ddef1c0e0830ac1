"""The written decks of book/slides/, filled in from the chapters and shown with reveal.js 5.2.1."""
