attncheck_library(judge
  SOURCES
    bits.cpp
    common_factor.cpp
    delta_drift.cpp
    drift_fit.cpp
    impossible.cpp
    judge.cpp
    local_grade.cpp
    part.cpp
    places.cpp
    repeats.cpp
    scale_drift.cpp
    score.cpp
  PUBLIC attncheck_reference attncheck_reports)

attncheck_test(judge SOURCES judge_test.cpp local_grade_test.cpp
  LIBRARIES attncheck_properties attncheck_optimized)
