"""The offline side: briefs, workspaces, evaluation, the ledger and promotion."""
