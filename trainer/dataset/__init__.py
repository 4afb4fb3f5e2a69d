"""From records to the examples that train, with their oracles."""
