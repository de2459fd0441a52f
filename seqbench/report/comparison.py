from seqbench.report.baselines import CONTROL as CONTROL
