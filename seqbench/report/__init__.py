"""Tables, figures and pages: of runs, ESS and samples alike."""
