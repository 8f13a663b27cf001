# Chips by the version of their HTP. docs/recipes.md names the source of every column.
#   qnn_id:    QNN's number for the chip (Qnn_SocModel_t).
#   vtcm_mb:   its on-chip memory.
#   graph_mib: the most that QNN's compiler lets one graph allocate on it.
#   variants:  other part numbers, as `getprop ro.soc.model` prints them, that take the same file.
#              A speed bin, such as the -AB of SM8550-AB, needs no entry.
#   sold_as:   marketing names.
# Nothing here follows from spelling: SM8735 has an older HTP than SM8650.
68:
  default_recipe: 16a8w
  socs:
    SA8295: {qnn_id: 39, vtcm_mb: 8, graph_mib: 2048, variants: [SA8295P]}
    SA8540: {qnn_id: 62, vtcm_mb: 8, graph_mib: 2048}
    SM8350: {qnn_id: 30, vtcm_mb: 4, graph_mib: 2048, variants: [SM8350P], sold_as: [Snapdragon 888]}
    SM7350: {qnn_id: 32, vtcm_mb: 2, graph_mib: 2048, sold_as: [Snapdragon 780G]}
    SM7325: {qnn_id: 35, vtcm_mb: 2, graph_mib: 2048, sold_as: [Snapdragon 778G]}
    SM7315: {qnn_id: 38, vtcm_mb: 2, graph_mib: 2048}
    QCM6490: {qnn_id: 93, vtcm_mb: 2, graph_mib: 2048, variants: [QCS6490]}
69:
  default_recipe: 16a8w
  socs:
    SM8450: {qnn_id: 36, vtcm_mb: 8, graph_mib: 2048, variants: [QCS8450], sold_as: [Snapdragon 8 Gen 1]}
    SM8475: {qnn_id: 42, vtcm_mb: 8, graph_mib: 2048, sold_as: [Snapdragon 8+ Gen 1]}
    SM7475: {qnn_id: 54, vtcm_mb: 4, graph_mib: 2048, sold_as: [Snapdragon 7+ Gen 2]}
    SM7450: {qnn_id: 41, vtcm_mb: 2, graph_mib: 2048, sold_as: [Snapdragon 7 Gen 1]}
    SXR2230P: {qnn_id: 53, vtcm_mb: 8, graph_mib: 2048}
73:
  default_recipe: 16a4w_block
  socs:
    SM8550: {qnn_id: 43, vtcm_mb: 8, graph_mib: 3584, variants: [SM8550P], sold_as: [Snapdragon 8 Gen 2]}
    SM8635: {qnn_id: 68, vtcm_mb: 4, graph_mib: 3584, sold_as: [Snapdragon 8s Gen 3]}
    SM8735: {qnn_id: 85, vtcm_mb: 8, graph_mib: 3584, sold_as: [Snapdragon 8s Gen 4]}
    SM7435: {qnn_id: 61, vtcm_mb: 2, graph_mib: 3584, sold_as: [Snapdragon 7s Gen 2]}
    SM7550: {qnn_id: 64, vtcm_mb: 2, graph_mib: 2048, sold_as: [Snapdragon 7 Gen 3]}
    SM7635: {qnn_id: 73, vtcm_mb: 2, graph_mib: 3584, sold_as: [Snapdragon 7s Gen 3]}
    SM7675: {qnn_id: 70, vtcm_mb: 4, graph_mib: 3584, sold_as: [Snapdragon 7+ Gen 3]}
    SM7750: {qnn_id: 86, vtcm_mb: 4, graph_mib: 3584, variants: [QCS7790], sold_as: [Snapdragon 7 Gen 4]}
    SM6450: {qnn_id: 50, vtcm_mb: 2, graph_mib: 2048, sold_as: [Snapdragon 6 Gen 1]}
    SM6475: {qnn_id: 76, vtcm_mb: 2, graph_mib: 3584, sold_as: [Snapdragon 6 Gen 3]}
    SM6650: {qnn_id: 74, vtcm_mb: 2, graph_mib: 3584}
    QCM6690: {qnn_id: 78, vtcm_mb: 2, graph_mib: 3584, variants: [QCS6690]}
    QCS8550: {qnn_id: 66, vtcm_mb: 8, graph_mib: 3584, variants: [QCM8550, QCM8550LA, QCM8550LE]}
    QCS9100: {qnn_id: 77, vtcm_mb: 8, graph_mib: 3584, variants: [QCS9075]}
    SA8255: {qnn_id: 52, vtcm_mb: 8, graph_mib: 3584, variants: [SA8255P, SA8650P, SA8775P]}
    SC8380XP:
      qnn_id: 60
      vtcm_mb: 8
      graph_mib: 3584
      variants: [SC8340XP]
      sold_as: [Snapdragon X Elite, Snapdragon X Plus, Snapdragon X Plus 8-Core]
    SSG2115P: {qnn_id: 46, vtcm_mb: 2, graph_mib: 2048, variants: [SAR2130P]}
    SSG2125P: {qnn_id: 58, vtcm_mb: 2, graph_mib: 2048, variants: [SAR1130P]}
    SXR1230P: {qnn_id: 45, vtcm_mb: 2, graph_mib: 2048}
75:
  default_recipe: 16a4w_block
  socs:
    SM8650: {qnn_id: 57, vtcm_mb: 8, graph_mib: 3584, variants: [SM8650P], sold_as: [Snapdragon 8 Gen 3]}
    QCS8625: {qnn_id: 90, vtcm_mb: 8, graph_mib: 3584}
    QCS8300: {qnn_id: 82, vtcm_mb: 8, graph_mib: 3584, variants: [QCS8275]}
79:
  default_recipe: 16a4w_block
  socs:
    SM8750:
      qnn_id: 69
      vtcm_mb: 8
      graph_mib: 3584
      variants: [SM8750P, SM8750-AC, CQ8750S, QCS8750]
      sold_as: [Snapdragon 8 Elite, Snapdragon 8 Elite for Galaxy]
    SXR2330P: {qnn_id: 75, vtcm_mb: 8, graph_mib: 3584}
81:
  default_recipe: 16a4w_block
  socs:
    SM8850:
      qnn_id: 87
      vtcm_mb: 8
      graph_mib: 3584
      variants: [SM8850P, SM8850-AD]
      sold_as: [Snapdragon 8 Elite Gen 5, Snapdragon 8 Elite Gen 5 for Galaxy]
    SM8845: {qnn_id: 97, vtcm_mb: 8, graph_mib: 3584, variants: [SM8845P], sold_as: [Snapdragon 8 Gen 5]}
    SA8797: {qnn_id: 72, vtcm_mb: 16, graph_mib: 3584}
    SC8480XP: {qnn_id: 88, vtcm_mb: 8, graph_mib: 3584, sold_as: [Snapdragon X2 Elite]}
    SAR2230P: {qnn_id: 95, vtcm_mb: 4, graph_mib: 3584}
    SW6100: {qnn_id: 96, vtcm_mb: 4, graph_mib: 3584}
