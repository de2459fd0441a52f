from fla.layers import HGRN2Attention
