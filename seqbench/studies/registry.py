"""Every study, one line each. Its module has the same name."""

from typing import Literal

Size = Literal["quick", "full", "published"]

STUDIES = {
    "dlr-atomic": "DLR, DSS and attention on the eleven atomic tasks, shallow and deep",
    "dlr-long-shift": "R² on shift against the length and the state size, for DLR and DLR-prod",
    "ess-correlation": "Whether ESS tracks accuracy better than TSS does, and whether small states saturate",
    "ess-init": "ESS of untrained GLA, S6 and GLA-S6, and what it foretells about MQAR",
    "ess-regularizer": "Whether a penalty on the decay mends collapsed GLA and WLA",
    "ess-distill": "Whether a layer of higher ESS is harder to distill into a smaller state",
    "ess-hybrids": "Which layer's ESS tracks accuracy, over all orders of GLA and attention",
    "state-modulation": "ESS by token in a pretrained language model, around separators and closing braces",
    "language-models": "The board's layers as language models: whether the suite ranks them, and ESS at separators",
}
