settings:
  stepsize: {no_average: true}
