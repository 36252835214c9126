"""From candidates to a kernel tree: evaluation, the ledger, promotion, and renewing evidence."""
