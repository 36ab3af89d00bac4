# The PFE paper's plain recipe, on four moduli and with the control embeddings
config: pfe-paper
seeds: [200]
variants:
  paper-7: {data.modulus: 7}
  paper-59: {data.modulus: 59}
  paper-385: {data.modulus: 385}
  paper-105: {}
  shuffled: {model.embedding: shuffled}
  base10: {model.embedding: base10}
  learned: {model.embedding: learned}
