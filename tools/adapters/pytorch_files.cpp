#include "tools/adapters/pytorch_files.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "reports/tell.h"
#include "tools/adapters/connection.h"
#include "tools/adapters/janitor.h"
#include "tools/adapters/python.h"
#include "tools/adapters/user_kernel.h"

namespace attncheck::adapters {

StoredTensors read_pytorch_file(const std::filesystem::path& path, const std::string& program,
                                const std::string& python) {
  const Janitor janitor(program);
  Launch launch = python_launch("_pytorch_files", python);
  launch.command.push_back(path.string());
  Connection connection(launch, janitor, nullptr);
  try {
    const Message message = connection.ask("{}", Pages(), {INFINITY});
    const nlohmann::json reply = parse_json(message.header);
    if (reply.contains("warning")) {
      tell(fmt::format("warning: {}: {}", path.string(), reply.at("warning").get<std::string>()));
    }
    if (reply.contains("error")) {
      refuse("{}", excerpt(reply.at("error").get<std::string>()));
    }
    StoredTensors stored{.texts = reply.at("texts")};
    for (const auto& entry : tensors_in(reply.at("tensors"), message.payload)) {
      stored.loaders[entry.first] = [tensor = entry.second](Opaque) { return tensor; };
    }
    return stored;
  } catch (const WorkerLost& lost) {
    refuse("Python could not read it: {}. {}", lost.how, excerpt(connection.take_output()));
  }
}

}  // namespace attncheck::adapters
