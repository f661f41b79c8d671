"""Tables: file → cells → typed columns → a `Dataset`, and the encoding fitted on it."""
