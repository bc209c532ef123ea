add_subdirectory(faults)

attncheck_library(judge
  SOURCES
    judge/common_factor.cpp
    judge/delta_drift.cpp
    judge/drift_fit.cpp
    judge/impossible.cpp
    judge/judge.cpp
    judge/local_grade.cpp
    judge/part.cpp
    judge/places.cpp
    judge/repeats.cpp
    judge/scale_drift.cpp
    judge/score.cpp
  PUBLIC attncheck_reference attncheck_reports)

attncheck_library(properties
  SOURCES
    comparison.cpp
    checks/concealment.cpp
    checks/derived_cases.cpp
    checks/execution.cpp
    checks/general.cpp
    checks/gradients.cpp
    checks/large_grids.cpp
    checks/large_offsets.cpp
    checks/masked_lattice.cpp
    checks/packing.cpp
    checks/properties.cpp
    checks/repetition.cpp
    checks/reuse.cpp
    checks/rotation.cpp
    checks/scale_sign.cpp
    checks/softmax_splits.cpp
    checks/sparse.cpp
    checks/state_carry.cpp
    checks/trial.cpp
    checks/unused_keys.cpp
    checks/visible_nan.cpp
    diagnosis/advice.cpp
    diagnosis/contents.cpp
    diagnosis/diagnosis.cpp
    diagnosis/errors.cpp
    diagnosis/evidence.cpp
    diagnosis/explanations.cpp
    diagnosis/extent.cpp
    diagnosis/fits.cpp
    diagnosis/gradients.cpp
    diagnosis/pictures.cpp
    diagnosis/readings.cpp
    diagnosis/readout.cpp
    diagnosis/softmax_habits.cpp
    diagnosis/spread.cpp
    gate/case_list.cpp
    gate/counterexample.cpp
    gate/coverage.cpp
    gate/examine.cpp
    gate/explain.cpp
    gate/gate.cpp
    gate/generate.cpp
    gate/named_sizes.cpp
    gate/optional_outputs.cpp
    gate/plan.cpp
    gate/schedule.cpp
    gate/shrink.cpp
    gate/verdict.cpp
    generators/capacity.cpp
    generators/dim_rules.cpp
    generators/draft.cpp
    generators/edges.cpp
    generators/fill.cpp
    generators/recipe.cpp
    models/config.cpp
    models/known_models.cpp
    models/model.cpp
    selftest/advice_check.cpp
    selftest/selftest.cpp
    selftest/usual_rules.cpp
    variants/axial.cpp
    variants/axial_contract.cpp
    variants/fractal.cpp
    variants/gated_delta.cpp
    variants/hybrid.cpp
    variants/linear.cpp
    variants/magnitudes.cpp
    variants/packing.cpp
    variants/parts.cpp
    variants/rmsnorm.cpp
    variants/rope.cpp
    variants/softmax.cpp
    variants/softmax_diagnosis.cpp
    variants/softmax_shapes.cpp
    variants/softmax_sizes.cpp
    variants/suite.cpp
    variants/swiglu.cpp
    variants/transformer_layer.cpp
  PUBLIC attncheck_judge
  PRIVATE attncheck_faults rapidcheck)

attncheck_test(properties
  SOURCES diagnosis/diagnosis_test.cpp diagnosis/findings_test.cpp gate/explain_test.cpp
    diagnosis/small_faults_test.cpp
    judge/local_grade_test.cpp gate/gate_test.cpp gate/gradients_test.cpp
    gate/schedule_test.cpp judge/contracts_test.cpp judge/judge_test.cpp
  LIBRARIES attncheck_properties attncheck_optimized)
