from fla.layers import GatedDeltaNet2
