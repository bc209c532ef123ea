// The command line's grammar and help.
#include <fmt/core.h>

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>

#include "core/error.h"
#include "core/parallel.h"
#include "core/variant.h"
#include "reports/report.h"
#include "reports/tell.h"
#include "tools/adapters/janitor.h"
#include "tools/adapters/library.h"
#include "tools/cli/commands.h"

namespace attncheck::cli {
namespace {

using Command = int (*)(const Options&);

// A billion cases of each variant is years of work.
constexpr int64_t kMaxCases = 1'000'000'000;

// One big case follows another, and memory that comes anew from the system costs more than filling
// it does.
void keep_freed_memory() {
  // Before 2.35, glibc refuses more than the first.
  for (const int mebibytes : {32, 512}) {
    mallopt(M_MMAP_THRESHOLD, mebibytes << 20);
  }
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

// For generated cases, --dtype TENSOR=f32 is another name for the specialty that widens the tensor.
void name_wide_tensors_as_specialties(Options& options) {
  for (const Variant& variant : all_variants()) {
    for (const Specialty& specialty : variant.specialties) {
      if (!specialty.widens.empty() && std::erase(options.dtypes, specialty.widens + "=f32") > 0) {
        options.always.push_back(specialty.name);
      }
    }
  }
}

// One value each time, so that a repeatable option does not swallow the case file after it.
CLI::Option* add_list(CLI::App& app, const std::string& name, Names& target,
                      const std::string& type, const std::string& help) {
  return app.add_option(name, target, help)->type_name(type)->allow_extra_args(false);
}

void add_kernel_options(CLI::App& app, Options& o) {
  app.add_option("--timeout", o.timeout, "For each call of your kernel (default: 60)")
      ->type_name("SECONDS");
  app.add_option("--device", o.device, "Where your kernel's tensors are: cpu, cuda or cuda:1")
      ->type_name("DEVICE");
  app.add_option("--arrays", o.arrays, "What a Python function gets: torch (default), numpy or jax")
      ->type_name("LIBRARY");
  app.add_option("--caller", o.caller)->allow_extra_args(false)->group("");
}

void add_report_options(CLI::App& app, Options& o) {
  app.add_option("--report", o.report, "Write the JSON report")->type_name("FILE");
  app.add_option("--junit", o.junit, "Write it as JUnit XML")->type_name("FILE");
  app.add_option("--markdown", o.markdown, "Write a summary for a pull request")->type_name("FILE");
  app.add_option("--html", o.html, "Write it as one HTML page")->type_name("FILE");
}

// Every option, once. Commands pick theirs by name.
void add_option(CLI::App& app, Options& o, const std::string& name) {
  const auto list = [&](Names& target, const char* type, const char* help) {
    add_list(app, name, target, type, help);
  };
  const auto text = [&](std::string& target, const char* type, const char* help) {
    app.add_option(name, target, help)->type_name(type);
  };
  const std::map<std::string, std::function<void()>> adders = {
      {"--impl",
       [&] {
         list(o.implementations, "NAME",
              "One from `attncheck list`, or py:FILE:FUNCTION, lib:PATH or exec:COMMAND");
         if (app.get_name() != "selftest") {
           add_kernel_options(app, o);
         }
       }},
      {"--variant", [&] { list(o.variants, "NAME", "A variant"); }},
      {"--property",
       [&] { list(o.properties, "NAME", "Check only this, even where --param breaks its claim"); }},
      {"--dtype",
       [&] {
         list(o.dtypes, "TYPE", "f64, f32, f16 or bf16, or TENSOR=TYPE such as k=e4m3 or v=q8_0");
       }},
      {"--precision",
       [&] {
         text(o.precision, "CONTRACT",
              "strict, fused, eager, tf32, fp8, int8 or ggml, then ,RELAXATION or ,ROLE=TYPE");
       }},
      {"--param", [&] { list(o.params, "NAME=VALUE", "Fix a parameter: JSON or a bare word"); }},
      {"--captured",
       [&] { list(o.captured, "[NAME=]FILE", "Tensors that a score_mod or a mask_mod reads"); }},
      {"--dim", [&] { list(o.dims, "RULE", "Supported shapes: D=64,128  Lq=128n  Dv=D  B=1..4"); }},
      {"--without",
       [&] {
         list(o.without, "NAME", "Rule out an optional tensor or parameter, or edge values");
       }},
      {"--always",
       [&] { list(o.always, "NAME", "An optional tensor or parameter that the kernel needs"); }},
      {"--model",
       [&] {
         text(o.model, "NAME", "One model's shapes: from `attncheck list`, or a config.json");
       }},
      {"--require",
       [&] { list(o.required, "PROPERTY", "Make an optional promise fail the gate"); }},
      {"--layout", [&] { list(o.layout, "[TENSOR=]bshd", "Sequence comes before heads"); }},
      {"--input",
       [&] {
         list(o.inputs, "[NAME=]FILE", "One tensor, or all, of a .safetensors, .npy or .npz file");
         app.add_option("--prefix", o.prefix, "Take only the weights whose names start so")
             ->type_name("TEXT");
       }},
      {"--output", [&] { list(o.outputs, "[NAME=]FILE", "A saved result to judge"); }},
      {"--rows", [&] { text(o.rows, "RANGE", "Judge only these rows: 5, 0..63 or 0:64"); }},
      {"--heads", [&] { text(o.heads, "RANGE", "Judge only these heads"); }},
      {"--oracle",
       [&] {
         text(o.oracle, "WHERE",
              "Where softmax is judged: auto (where the kernel's tensors are), cpu, gpu or "
              "gpu-host");
       }},
      {"--shard", [&] { text(o.shard, "I/N", "Run the I-th of N equal parts, counting from 1"); }},
      {"--report", [&] { add_report_options(app, o); }},
      {"--failures",
       [&] { text(o.failures, "DIR", "Where counterexamples go (default: failures)"); }},
      {"--large",
       [&] {
         app.add_flag(
             name, o.large,
             "Add offsets past 2^31 and 2^32, and grids past 65,535. Says its memory first");
       }},
      {"--untrusted",
       [&] {
         app.add_flag(name, o.untrusted,
                      "For machine-written kernels: a fresh seed, and a skip or unfinished work "
                      "fails. It is no sandbox: the kernel runs with your rights");
       }},
      {"--seed", [&] { app.add_option(name, o.seed, "Decides the cases (default: 0)"); }},
      {"--cases",
       [&] {
         app.add_option(name, o.cases, "Cases per variant and type")
             ->check(CLI::Range(int64_t{1}, kMaxCases));
       }},
      {"--threads",
       [&] {
         app.add_option(name, o.threads, "Threads (default: all)")
             ->check(CLI::Range(1, kMaxThreads));
       }},
  };
  adders.at(name)();
}

// So that a kernel cannot have been fitted to the cases.
void draw_fresh_seed(Options& options) {
  if (!options.shard.empty()) {
    refuse(
        "--untrusted draws a fresh seed, but shards must share one: give each the same new --seed");
  }
  options.seed = std::random_device()();
  tell(fmt::format("a fresh seed. --seed {} repeats this run", options.seed));
}

class Grammar {
 public:
  explicit Grammar(Options& options) : options_(options) {
    app_.set_version_flag("--version", "attncheck " + version());
    app_.require_subcommand(0, 1);
    app_.footer(
        "Exit status: 0 passed, 1 an implementation failed, 2 no verdict.\n\n"
        "Examples:\n"
        "  attncheck check\n"
        "  attncheck compare case.safetensors --output result.safetensors\n"
        "  attncheck check --help");
    add_gate_commands();
    add_probe_command();
    add_case_commands();
    add_golden_commands();
    add_bench_command();
    add_report_command();
    add("list", "List variants, implementations and properties", list_command, {},
        "attncheck list");
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : exit_status(Verdict::inconclusive);
    }
    if (app_.get_subcommands().empty()) {
      fmt::print(stderr, "{}", app_.help());
      return exit_status(Verdict::inconclusive);
    }
    const CLI::App& command = *app_.get_subcommands()[0];
    options_.command = command.get_name();
    for (const CLI::App* action : command.get_subcommands()) {
      options_.command += " " + action->get_name();
    }
    options_.arguments.assign(argv + 1, argv + argc);
    if (options_.command == "check" && app_.get_subcommand("check")->count("--report") == 0) {
      options_.report = "attncheck-report.json";
    }
    if (options_.untrusted) {
      tell("--untrusted is no sandbox: the kernel runs with your rights");
    }
    if (options_.command == "check" && options_.untrusted && command.count("--seed") == 0) {
      draw_fresh_seed(options_);
    }
    if (contains({"check", "probe", "golden generate"}, options_.command)) {
      name_wide_tensors_as_specialties(options_);
    }
    if ((options_.command == "check" && !options_.large) || options_.command == "selftest") {
      keep_freed_memory();
    }
    if (options_.threads) {
      set_thread_count(*options_.threads);
    }
    return commands_.at(options_.command)(options_);
  }

 private:
  CLI::App& add(const std::string& name, const std::string& summary, Command command,
                const Names& option_names, const std::string& examples) {
    const Names words = split(name, ' ');
    CLI::App& parent = words.size() > 1 ? *app_.get_subcommand(words[0]) : app_;
    CLI::App& sub = *parent.add_subcommand(words.back(), summary);
    for (const std::string& option : option_names) {
      add_option(sub, options_, option);
    }
    sub.footer("Examples:\n  " + join(split(examples, '\n'), "\n  "));
    commands_[name] = command;
    return sub;
  }

  void add_gate_commands() {
    add("check", "The gate: generated cases and properties. Writes attncheck-report.json",
        check_command,
        {"--impl",  "--variant",   "--property", "--dtype",   "--precision", "--param",
         "--dim",   "--without",   "--always",   "--model",   "--require",   "--layout",
         "--seed",  "--cases",     "--shard",    "--threads", "--report",    "--failures",
         "--large", "--untrusted", "--captured", "--oracle"},
        "attncheck check\n"
        "attncheck check --impl eigen --variant softmax --dtype bf16 --dim D=64,128\n"
        "attncheck check --variant hybrid --param linear_scope=all --property causality\n"
        "attncheck check --impl py:kernel.py:attention --variant softmax --gradients\n"
        "attncheck check --impl py:kernel.py:attention --model llama-3-8b\n"
        "attncheck check --cases 2000 --shard 1/4 --report shard1.json")
        .add_flag("--gradients", options_.gradients,
                  "Check your kernel's backward pass too: PyTorch's and JAX's by autograd");
    add("replay", "Rerun a saved counterexample", replay_command,
        {"--impl", "--precision", "--untrusted", "--threads", "--report"},
        "attncheck replay failures/softmax-3f2a91c0.safetensors --impl loop")
        .add_option("file", options_.case_file, "The counterexample")
        ->required();
    add("selftest", "Run the gate on faulty kernels and correct controls", selftest_command,
        {"--impl", "--variant", "--dtype", "--seed", "--cases", "--threads", "--report",
         "--failures"},
        "attncheck selftest\n"
        "attncheck selftest --variant linear --seed 3");
  }

  void add_probe_command() {
    CLI::App& probe =
        add("probe", "Find a kernel's conventions, and print the check command that states them",
            probe_command,
            {"--impl", "--variant", "--dtype", "--precision", "--param", "--dim", "--without",
             "--always", "--layout", "--seed", "--cases", "--threads", "--captured"},
            "attncheck probe --impl py:kernel.py:attention --variant softmax\n"
            "attncheck probe --impl lib:./kernel.so --dtype bf16 --dim D=64,128");
    probe.add_flag("--gradients", options_.gradients, "Rehearse your kernel's backward pass too");
    probe.get_option("--impl")->required();
  }

  void add_case_commands() {
    add("compare", "Judge implementations and saved results on one case, side by side",
        compare_command,
        {"--impl", "--output", "--variant", "--input", "--param", "--dtype", "--precision",
         "--always", "--dim", "--layout", "--rows", "--heads", "--threads", "--report",
         "--captured", "--oracle"},
        "attncheck compare case.safetensors --impl loop --impl eigen --dtype bf16\n"
        "attncheck compare case.safetensors --output result.safetensors\n"
        "attncheck compare --variant softmax --param causal=true --input qkv.safetensors \\\n"
        "  --output out.safetensors")
        .add_option("case", options_.case_file, "The case file");
    CLI::App& run = add("run", "Compute a case's outputs", run_command,
                        {"--impl", "--variant", "--input", "--param", "--dtype", "--always",
                         "--dim", "--layout", "--threads", "--captured"},
                        "attncheck run case.safetensors --impl reference -o expected.safetensors");
    run.add_option("case", options_.case_file, "The case file");
    run.add_option("-o,--output", options_.result_file, "The result: .safetensors, .npz or .npy")
        ->required();
    run.get_option("--impl")->required();
  }

  void add_golden_commands() {
    app_.add_subcommand("golden", "Write golden vectors, or check them and against them")
        ->require_subcommand(1);
    add("golden generate", "Write small cases with their answers and budgets",
        golden_generate_command,
        {"--variant", "--dtype", "--precision", "--param", "--dim", "--always", "--require",
         "--seed", "--threads", "--captured"},
        "attncheck golden generate vectors\n"
        "attncheck golden generate vectors --variant softmax --dtype bf16 --dim D=64 --dim Dv=D")
        .add_option("folder", options_.golden_folder, "Where the vectors and their manifest go")
        ->required();
    CLI::App& verify =
        add("golden verify", "Check a suite's integrity, and judge by its budgets",
            golden_verify_command,
            {"--impl", "--variant", "--dtype", "--param", "--dim", "--always", "--layout",
             "--threads", "--report"},
            "attncheck golden verify vectors\n"
            "attncheck golden verify vectors --impl simd\n"
            "attncheck golden verify vectors --variant softmax --results my-results");
    verify.add_option("folder", options_.golden_folder, "The suite")->required();
    add_list(verify, "--results", options_.result_folders, "DIR",
             "A folder with ID.safetensors, ID.npz, ID.npy or ID.skip for each vector");
    verify.add_flag("--gradients", options_.gradients,
                    "Give your kernel the gradients' vectors too");
    add_list(verify, "--vector", options_.vectors, "ID", "Judge only this vector");
  }

  void add_report_command() {
    CLI::App& report =
        add("report", "Render a saved report, merge shards, or compare two runs", report_command,
            {"--report"},
            "attncheck report attncheck-report.json --html report.html --junit junit.xml\n"
            "attncheck report shard*.json --report merged.json\n"
            "attncheck report new.json --baseline old.json --markdown summary.md");
    report.add_option("files", options_.saved_reports, "A JSON report, or every shard of a run");
    report.add_option("--baseline", options_.baseline, "An earlier report: show what got worse")
        ->type_name("FILE");
    report.add_flag("--schema", options_.schema, "Only print the reports' JSON Schema")
        ->excludes("files");
  }

  void add_bench_command() {
    CLI::App& bench =
        add("bench", "Judge implementations at production sizes, then time them", bench_command,
            {"--impl", "--variant", "--dtype", "--precision", "--threads", "--report"},
            "attncheck bench --variant softmax --threads 2\n"
            "attncheck bench case.safetensors --impl simd --impl eigen --dtype bf16");
    bench.add_option("case", options_.case_file, "A case file, in place of the workloads");
    add_list(bench, "--workload", options_.workloads, "NAME", "A built-in case, such as linear");
    bench.add_option("--repeats", options_.repeats, "Timed runs (default: 15)")
        ->check(CLI::Range(int64_t{1}, kMaxCases));
    bench.add_flag("--unverified", options_.unverified, "Only time, which gives no verdict");
    bench.add_option("--save", options_.save_folder, "Only write the workloads as case files")
        ->type_name("DIR")
        ->excludes("--dtype", "--report", "--junit", "--markdown", "--html");
  }

  Options& options_;
  CLI::App app_{"Tells whether an attention implementation is right.", "attncheck"};
  std::map<std::string, Command> commands_;
};

int run_command_line(int argc, char** argv) {
  // The next file to be opened would take its number, and get the summary.
  if (fcntl(STDOUT_FILENO, F_GETFD) < 0) {
    refuse("cannot write to standard output: it is closed");
  }
  Options options;
  find_helpers(options);
  const int status = Grammar(options).run(argc, argv);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    refuse("cannot write to standard output: {}", std::strerror(errno));
  }
  return status;
}

}  // namespace
}  // namespace attncheck::cli

int main(int argc, char** argv) {
  try {
    if (argc == 2 && std::string_view(argv[1]) == attncheck::adapters::kJanitorFlag) {
      return attncheck::adapters::janitor_main();
    }
    if (argc == 3 && std::string_view(argv[1]) == attncheck::adapters::kLibraryFlag) {
      return attncheck::adapters::library_main(argv[2]);
    }
    return attncheck::cli::run_command_line(argc, argv);
  } catch (const std::bad_alloc&) {
    attncheck::tell("out of memory");
  } catch (const std::exception& error) {
    attncheck::tell(error.what());
  }
  return attncheck::exit_status(attncheck::Verdict::inconclusive);
}
