"""Vision-language-action policies: a prompt on the KV core, and a head that makes it a chunk."""
