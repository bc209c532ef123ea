attncheck_library(judge
  SOURCES
    bits.cpp
    common_factor.cpp
    correlation.cpp
    delta_drift.cpp
    drift_fit.cpp
    dropout_pattern.cpp
    floors.cpp
    gpu_judge.cpp
    gpu_measurer.cpp
    impossible.cpp
    judge.cpp
    local_grade.cpp
    ordinary_rows.cpp
    part.cpp
    places.cpp
    reasons.cpp
    repeats.cpp
    sampled.cpp
    scale_drift.cpp
    score.cpp
  PUBLIC attncheck_gpu_oracle attncheck_reference attncheck_reports
  PRIVATE Eigen3::Eigen)
target_compile_options(attncheck_judge PRIVATE ${attncheck_vectorizing})
# Eigen takes long, so the other files do not wait for it.
set_source_files_properties(correlation.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

attncheck_test(judge SOURCES dropout_pattern_test.cpp floors_test.cpp judge_test.cpp local_grade_test.cpp
  LIBRARIES attncheck_properties attncheck_optimized)

# It uses a GPU if there is one.
attncheck_test(gpu_oracle SOURCES ../reference/gpu/oracle_test.cpp gpu_judge_test.cpp
  LIBRARIES attncheck_faults attncheck_properties)
