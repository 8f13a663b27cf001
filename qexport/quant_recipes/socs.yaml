# Every chip of ExecuTorch's QcomChipset, by the version of its HTP. The number is its on-chip memory (VTCM) in MB.
68:
  default_recipe: 16a8w
  socs: {SA8295: 8, SA8540: 8, SM8350: 4, QCM6490: 2}
69:
  default_recipe: 16a8w
  socs: {SM8450: 8, SM8475: 8, SXR2230P: 8}
73:
  default_recipe: 16a4w_block
  socs: {SM8550: 8, SA8255: 8, QCS9100: 8, SC8380XP: 8, SM7675: 4, SM8635: 4, SSG2115P: 2, SSG2125P: 2, SXR1230P: 2}
75:
  default_recipe: 16a4w_block
  socs: {SM8650: 8}
79:
  default_recipe: 16a4w_block
  socs: {SM8750: 8, SXR2330P: 8}
81:
  default_recipe: 16a4w_block
  socs: {SA8797: 16, SM8850: 8, SM8845: 8, SC8480XP: 8, SAR2230P: 4, SW6100: 4}
