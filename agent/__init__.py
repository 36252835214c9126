"""The offline side: briefs, workspaces, the model loop, evaluation, the ledger, promotion and regeneration."""
