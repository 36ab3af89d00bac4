# The PFE paper's plain recipe, and the gated one with control embeddings
seeds: [200]
variants:
  paper-7: {config: pfe-paper, data.modulus: 7}
  paper-59: {config: pfe-paper, data.modulus: 59}
  paper-385: {config: pfe-paper, data.modulus: 385}
  shuffled-105: {config: pfe, model.embedding: shuffled}
  base10-105: {config: pfe, model.embedding: base10}
  learned-105: {config: pfe, model.embedding: learned}
