name: Bug
description: A wrong result, an error, a crash, or a call that is slower than it should be
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened, and what did you expect?
      description: Give the whole traceback, if there is one.
    validations:
      required: true
  - type: textarea
    id: program
    attributes:
      label: A short program that shows it
      description: Shapes, strides, types and seeds matter. Random data is usually enough.
      render: python
  - type: textarea
    id: info
    attributes:
      label: The output of `keepbit info`
      description: If a GPU is involved, run `keepbit info --gpu`. If the command fails, paste its error.
      render: text
    validations:
      required: true
