"""Serving a model inside an inference engine. Nothing here imports one.

An adapter in `integrations/` supplies what differs between engines: its parameter classes and loaders, its own choice
of method for a layer, and the signal that a load is over.

    options.py, decision.py     what an operator asks for, and what then serves each layer
    shard.py                    where one rank's piece lies among a weight's scale blocks
    life.py                     a served weight's states, through the first load and every update
    linear.py, experts.py       the two kinds of served weight
    staging.py                  memory as a layer loads, and updates in place, for an engine that gives neither
    stream.py, tracing.py, intake.py    a checkpoint's tensors on their way through the model's own code
    readers.py, formula.py, hooks.py    what the model's code does with its layers
    missing.py                  which parameters a load must fill
    compatibility.py            whether an engine's version has what its adapter uses
    naming.py, report.py        a layer's names, and the log
"""
