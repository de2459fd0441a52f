from fla.layers import GatedSlotAttention
