"""What each op means: its public function, reference, specs and cases. Importing an op's module registers it."""
