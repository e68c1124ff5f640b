"""One model over several machines, each with a stage of its layers. See docs/distributed.md."""
