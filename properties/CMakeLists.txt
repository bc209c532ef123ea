attncheck_library(properties
  SOURCES
    comparison.cpp
    watcher.cpp
    checks/concealment.cpp
    checks/derived_cases.cpp
    checks/dropout.cpp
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
    diagnosis/narrowed.cpp
    diagnosis/pictures.cpp
    diagnosis/quantizing_advice.cpp
    diagnosis/quantizing_emulation.cpp
    diagnosis/quantizing_habits.cpp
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
    gate/model_fit.cpp
    gate/named_sizes.cpp
    gate/optional_outputs.cpp
    gate/plan.cpp
    gate/schedule.cpp
    gate/shrink.cpp
    gate/specialties.cpp
    gate/variant_choice.cpp
    gate/verdict.cpp
    generators/capacity.cpp
    generators/dim_rules.cpp
    generators/draft.cpp
    generators/edges.cpp
    generators/fill.cpp
    generators/preferences.cpp
    generators/probe.cpp
    generators/recipe.cpp
    generators/stored_values.cpp
    models/config.cpp
    models/known_models.cpp
    models/model.cpp
    models/rope_layer.cpp
    presentations/paging.cpp
    presentations/paging_diagnosis.cpp
    presentations/paging_stray_reads.cpp
    presentations/presentation_suite.cpp
    variants/cache_append_codes.cpp
    variants/cache_append_diagnosis.cpp
    variants/gated_delta_specialties.cpp
    variants/magnitudes.cpp
    variants/packing.cpp
    variants/parts.cpp
    variants/rope_diagnosis.cpp
    variants/rope_forms.cpp
    variants/softmax_diagnosis.cpp
    variants/softmax_mods.cpp
    variants/softmax_probes.cpp
    variants/softmax_quantizers.cpp
    variants/softmax_shapes.cpp
    variants/softmax_sizes.cpp
    variants/softmax_specialties.cpp
    variants/softmax_specialty_readings.cpp
    variants/softmax_storage.cpp
    variants/softmax_storage_readings.cpp
    variants/softmax_weighting.cpp
    variants/softmax_weighting_readings.cpp
    variants/suite.cpp
  PUBLIC attncheck_judge
  PRIVATE rapidcheck)
attncheck_variant_sources(properties properties/variants/variants.inc variants/NAME.cpp REQUIRED)
# Only the generators' loops over elements are hot. At -O1, GCC 12 sees an overrun in `vector = {one}`.
target_compile_options(attncheck_properties PRIVATE $<$<CONFIG:Release>:-O1> -Wno-array-bounds)
attncheck_unit_at(-O2 properties generators "^generators/")
attncheck_unit_at(-Og properties models "^models/")

set_source_files_properties(generators/fill.cpp
  PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2>;${attncheck_vectorizing}")

attncheck_library(conventions
  SOURCES
    conventions/account.cpp
    conventions/arguments.cpp
    conventions/faults.cpp
    conventions/first_case.cpp
    conventions/inquiry.cpp
    conventions/questions.cpp
    conventions/readings.cpp
    conventions/rehearsal.cpp
    conventions/samples.cpp
    conventions/size_rules.cpp
    conventions/sizes.cpp
  PUBLIC attncheck_properties)
# Its time goes into the oracle and the kernel.
target_compile_options(attncheck_conventions PRIVATE $<$<CONFIG:Release>:-Og>)

attncheck_test(properties
  SOURCES
    conventions/size_rules_test.cpp
    diagnosis/diagnosis_test.cpp
    diagnosis/findings_test.cpp
    diagnosis/small_faults_test.cpp
    gate/explain_test.cpp
    gate/gate_test.cpp
    gate/gradients_test.cpp
    gate/schedule_test.cpp
    variants/probes_test.cpp
  LIBRARIES attncheck_conventions attncheck_selftest attncheck_optimized)
