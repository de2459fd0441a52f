from seqbench.report.verdict import save_picture as draw_verdict
from seqbench.report.verdict import shown as verdict_sections

__all__ = ["draw_verdict", "verdict_sections"]
